// Dense flash attention on tensor cores. The CPU reference is in src/runtime/cpu/attention/exact.rs.
//
// A block takes 128 queries of one head, 32 to a warp, and visits the keys one tile at a time. With 32 queries to a
// warp, each fragment of K and V serves two MMAs, which halves the traffic to shared memory. A block uses at most 48
// KiB, so two blocks share one of GB10's SMs, and the softmax of one overlaps the MMAs of the other.

#include "attention.cuh"

namespace flash {

// The whole grid is (blocks of queries, query heads, sequences). One launch covers the part from `first_block` on.
template <DType TYPE, u32 HEAD>
__device__ inline void attend(Matrix qkv, u32 query_heads, u32 key_value_heads, u32 length, bool causal,
                              uint3 first_block) {
    constexpr u32 KEYS = 4096 / pitch(HEAD);
    __shared__ __align__(128) Tile<QUERIES, HEAD> queries;
    __shared__ __align__(128) Tile<KEYS, HEAD> keys, values;

    const u32 first_query = (first_block.x + blockIdx.x) * QUERIES, head = first_block.y + blockIdx.y;
    const u32 first_row = (first_block.z + blockIdx.z) * length;
    const u32 key_head = query_heads + head / (query_heads / key_value_heads);
    unsigned short* q = qkv.at<unsigned short>(first_row, head * HEAD);
    const unsigned short* k = qkv.at<unsigned short>(first_row, key_head * HEAD);
    const unsigned short* v = k + key_value_heads * HEAD;
    const u32 key_end = causal ? min(length, first_query + QUERIES) : length;
    const u32 unmasked_end = causal ? first_query : length;
    const float scale_log2 = LOG2_E / sqrtf((float)HEAD);

    // A tile's values arrive while its keys are in use, and the next tile's keys arrive while its values are in use.
    Warp<TYPE, HEAD, QUERIES, KEYS> warp(threadIdx.x / WARP);
    queries.fetch(q, qkv.stride, first_query, length);
    keys.fetch(k, qkv.stride, 0, length);
    for (u32 first_key = 0; first_key < key_end; first_key += KEYS) {
        await_fetch();
        values.fetch(v, qkv.stride, first_key, length);
        warp.score(queries, keys);
        await_fetch();
        if (first_key + KEYS < key_end) keys.fetch(k, qkv.stride, first_key + KEYS, length);
        if (first_key + KEYS > unmasked_end) warp.mask(first_query, first_key, length, causal);
        warp.softmax(scale_log2);
        warp.add_values(values);
    }

    // No other block reads these queries, so the result can replace them.
    warp.finish(queries);
    __syncthreads();
    for (u32 i = threadIdx.x; i < QUERIES * HEAD / VECTOR; i += THREADS) {
        const u32 row = i / (HEAD / VECTOR), vector = i % (HEAD / VECTOR);
        uint4* vectors = (uint4*)(q + (u64)(first_query + row) * qkv.stride);
        if (first_query + row < length) vectors[vector] = *queries.at(row, vector);
    }
}

}  // namespace flash

struct AttentionParams {
    Matrix qkv;
    u32 query_heads, key_value_heads, length, causal;
    uint3 first_block;
};

#define ATTENTION(name, type, head)                                                                            \
    extern "C" __global__ void __launch_bounds__(flash::THREADS, 2) name(const AttentionParams p) {            \
        flash::attend<type, head>(p.qkv, p.query_heads, p.key_value_heads, p.length, p.causal, p.first_block); \
    }

ATTENTION(attention_bf16_64, BF16, 64)
ATTENTION(attention_bf16_72, BF16, 72)
ATTENTION(attention_bf16_128, BF16, 128)
ATTENTION(attention_f16_64, F16, 64)
ATTENTION(attention_f16_128, F16, 128)

struct AttentionF32Params {
    Matrix qkv;
    u32 key_value_heads, length, causal;
};

// This kernel is for the audio encoder's one attention layer, which is short, is in f32, and has heads of up to 256.
// The grid is (rows, heads), and each block is one warp.
extern "C" __global__ void attention_f32(const AttentionF32Params p) {
    const u32 size = p.qkv.cols / (gridDim.y + 2 * p.key_value_heads), first = blockIdx.x / p.length * p.length;
    const u32 key_col = (gridDim.y + blockIdx.y / (gridDim.y / p.key_value_heads)) * size;
    auto fetch = [&](u32 row, u32 col) {
        Vector v;
        EACH(i) v.e[i] = i * WARP + threadIdx.x < size ? *p.qkv.at<float>(row, col + i * WARP + threadIdx.x) : 0;
        return v;
    };
    const Vector q = fetch(blockIdx.x, blockIdx.y * size);
    Vector output = {};
    float peak = minus_infinity(), total = 0;
    for (u32 key = first; key < (p.causal ? blockIdx.x + 1 : first + p.length); key++) {
        const Vector k = fetch(key, key_col), v = fetch(key, key_col + p.key_value_heads * size);
        float score = 0;
        EACH(i) score += q.e[i] * k.e[i];
        score = sum_over_lanes(score, WARP) * rsqrtf((float)size);
        const float top = fmaxf(peak, score), shrink = expf(peak - top), weight = expf(score - top);
        EACH(i) output.e[i] = output.e[i] * shrink + weight * v.e[i];
        total = total * shrink + weight;
        peak = top;
    }
    EACH(i) {
        const u32 col = i * WARP + threadIdx.x;
        if (col < size) *p.qkv.at<float>(blockIdx.x, blockIdx.y * size + col) = output.e[i] / total;
    }
}
