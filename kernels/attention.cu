// Dense flash attention on tensor cores. The CPU reference is in src/runtime/cpu/attention/exact.rs.
//
// A block takes 128 queries of one head, 32 to a warp, and visits the keys one tile at a time. With 32 queries to a
// warp, each fragment of K and V serves two MMAs, which halves the traffic to shared memory. A block uses at most 48
// KiB, so two blocks share one of GB10's SMs, and the softmax of one overlaps the MMAs of the other.

namespace flash {

// These must match src/runtime/cuda/attention.rs.
constexpr u32 THREADS = 128, QUERIES = 128;
constexpr float LOG2_E = 1.44269504f;

// A head is padded to whole MMA steps, and its rows in shared memory are padded further. The vision tower's heads of 72
// need both.
__device__ constexpr u32 padded(u32 head) { return (head + 15) / 16 * 16; }
__device__ constexpr u32 pitch(u32 head) { return (head + 63) / 64 * 64; }

// Starts an asynchronous copy of 16 bytes to shared memory. Unless `is_wanted`, it reads nothing and writes zeros.
__device__ inline void start_copy(u32 address, const void* source, bool is_wanted) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(__cvta_generic_to_global(source)),
                 "r"(is_wanted ? 16 : 0)
                 : "memory");
}

// Rows of one head in shared memory. Each row's vectors are swizzled by the low bits of the row's index, so that the
// eight rows of an ldmatrix fall in different banks.
template <u32 ROWS, u32 HEAD> struct Tile {
    static constexpr u32 VECTORS = pitch(HEAD) / VECTOR;
    uint4 vectors[ROWS * VECTORS];

    __device__ uint4* at(u32 row, u32 vector) { return &vectors[row * VECTORS + (vector ^ (row % 8))]; }
    __device__ u32 address(u32 row, u32 vector) { return (u32)__cvta_generic_to_shared(at(row, vector)); }

    // Starts copying the rows from `first` on. The padding, and any rows from `end` on, become zeros, because stale
    // bytes could be NaN and a softmax weight of zero would not cancel that.
    __device__ void fetch(const unsigned short* head, u32 stride, u32 first, u32 end) {
        const u32 vector = threadIdx.x % VECTORS, col = min(vector * VECTOR, HEAD - VECTOR);
        const bool is_padding = vector * VECTOR >= HEAD;
        UNROLLED(i, ROWS * VECTORS / THREADS) {
            const u32 row = i * (THREADS / VECTORS) + threadIdx.x / VECTORS;
            const unsigned short* source = head + (u64)min(first + row, end - 1) * stride + col;
            start_copy(address(row, vector), source, first + row < end && !is_padding);
        }
    }
};

// Once this returns, every warp can see the tile just fetched, and has finished reading the tile that was in use.
__device__ inline void await_fetch() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

__device__ inline void load_fragments(u32 (&f)[4], u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3])
                 : "r"(address)
                 : "memory");
}

__device__ inline void load_fragments_transposed(u32 (&f)[4], u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3])
                 : "r"(address)
                 : "memory");
}

// c (16x8) += a (16x16) b (16x8).
// Of c, a lane holds columns 2 * (lane % 4) and the next, in rows lane / 4 and lane / 4 + 8.
template <DType TYPE> __device__ inline void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#define MMA(type)                                                                                              \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, " \
        "{%8, %9}, {%0, %1, %2, %3};"                                                                          \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                       \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if (TYPE == BF16) MMA("bf16");
    else MMA("f16");
#undef MMA
}

__device__ inline float power_of_two(float exponent) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

__device__ inline float minus_infinity() { return __uint_as_float(0xff800000u); }

// One warp's share of a block's queries, with their online softmax. A lane sees two rows of each band.
template <DType TYPE, u32 HEAD, u32 QUERIES, u32 KEYS> struct Warp {
    // A band is the 16 queries of one MMA. A warp works on its bands side by side.
    static constexpr u32 BANDS = QUERIES / (THREADS / WARP) / 16;
    const u32 lane = threadIdx.x % WARP, first_row;
    float scores[BANDS][KEYS / 8][4];
    float output[BANDS][padded(HEAD) / 8][4] = {};
    // Each row's highest score so far.
    float peak[BANDS][2];
    // This lane's share of each row's sum of weights.
    float total[BANDS][2] = {};

    __device__ Warp(u32 index) : first_row(index * BANDS * 16) {
        UNROLLED(band, BANDS) peak[band][0] = peak[band][1] = minus_infinity();
    }

    __device__ u32 row(u32 band, u32 half) const { return first_row + band * 16 + half * 8 + lane / 4; }

    __device__ void score(Tile<QUERIES, HEAD>& queries, Tile<KEYS, HEAD>& keys) {
        UNROLLED(band, BANDS) UNROLLED(n, KEYS / 8) UNROLLED(i, 4) scores[band][n][i] = 0;
        UNROLLED(depth, padded(HEAD) / 16) {
            u32 q[BANDS][4], k[4];
            UNROLLED(band, BANDS) {
                load_fragments(q[band], queries.address(first_row + band * 16 + lane % 16, 2 * depth + lane / 16));
            }
            UNROLLED(n, KEYS / 16) {
                load_fragments(k, keys.address(n * 16 + lane / 16 * 8 + lane % 8, 2 * depth + lane / 8 % 2));
                UNROLLED(band, BANDS) {
                    mma<TYPE>(scores[band][2 * n], q[band], k[0], k[1]);
                    mma<TYPE>(scores[band][2 * n + 1], q[band], k[2], k[3]);
                }
            }
        }
    }

    __device__ void mask(u32 first_query, u32 first_key, u32 length, bool causal) {
        UNROLLED(band, BANDS) UNROLLED(n, KEYS / 8) UNROLLED(i, 4) {
            const u32 key = first_key + n * 8 + lane % 4 * 2 + i % 2;
            const bool is_later = causal && key > first_query + row(band, i / 2);
            if (key >= length || is_later) scores[band][n][i] = minus_infinity();
        }
    }

    // Turns scores into weights relative to each row's peak. Every query sees key 0, so the peak is always finite.
    __device__ void softmax(float scale_log2) {
        float tops[BANDS][2];
        bool is_higher = false;
        UNROLLED(band, BANDS) UNROLLED(half, 2) {
            float top = peak[band][half];
            UNROLLED(n, KEYS / 8) UNROLLED(i, 2) top = fmaxf(top, scores[band][n][2 * half + i]);
            top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 1));
            tops[band][half] = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 2));
            is_higher |= tops[band][half] > peak[band][half];
        }
        // In a long sequence, few tiles raise a peak. One branch serves all rows, so that the rows' shuffles can
        // overlap, and so can the exponentials below and the MMAs that follow.
        if (__any_sync(ALL_LANES, is_higher)) UNROLLED(band, BANDS) UNROLLED(half, 2) {
            const float shrink = power_of_two((peak[band][half] - tops[band][half]) * scale_log2);
            total[band][half] *= shrink;
            UNROLLED(n, HEAD / 8) UNROLLED(i, 2) output[band][n][2 * half + i] *= shrink;
            peak[band][half] = tops[band][half];
        }
        UNROLLED(band, BANDS) UNROLLED(half, 2) {
            const float offset = -peak[band][half] * scale_log2;
            UNROLLED(n, KEYS / 8) UNROLLED(i, 2) {
                float& score = scores[band][n][2 * half + i];
                score = power_of_two(fmaf(score, scale_log2, offset));
                total[band][half] += score;
            }
        }
    }

    __device__ void add_values(Tile<KEYS, HEAD>& values) {
        UNROLLED(depth, KEYS / 16) {
            // Two neighbouring accumulators of scores already have the layout of one left operand of an MMA.
            u32 weights[BANDS][4], v[4];
            UNROLLED(band, BANDS) UNROLLED(i, 4) {
                const float(&pairs)[4] = scores[band][2 * depth + i / 2];
                weights[band][i] = pack<TYPE>(pairs[i % 2 * 2], pairs[i % 2 * 2 + 1]);
            }
            UNROLLED(n, padded(HEAD) / 16) {
                load_fragments_transposed(v, values.address(depth * 16 + lane % 16, 2 * n + lane / 16));
                UNROLLED(band, BANDS) {
                    mma<TYPE>(output[band][2 * n], weights[band], v[0], v[1]);
                    mma<TYPE>(output[band][2 * n + 1], weights[band], v[2], v[3]);
                }
            }
        }
    }

    // Writes the normalised result over this warp's own rows of `queries`. From there it can be stored to global memory
    // in whole vectors.
    __device__ void finish(Tile<QUERIES, HEAD>& queries) {
        UNROLLED(band, BANDS) UNROLLED(half, 2) {
            const float inverse = 1 / sum_over_lanes(total[band][half], 4);
            UNROLLED(n, HEAD / 8) {
                const float(&sums)[4] = output[band][n];
                u32* pairs = (u32*)queries.at(row(band, half), n);
                pairs[lane % 4] = pack<TYPE>(sums[2 * half] * inverse, sums[2 * half + 1] * inverse);
            }
        }
    }
};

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
    float peak = flash::minus_infinity(), total = 0;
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
