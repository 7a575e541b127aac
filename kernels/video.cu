// The last steps of the decoders: blending overlapping tiles into frames, and the light decoder's pixel shuffle. The CPU
// references are in src/runtime/cpu/video.rs and convolution.rs.

#include "common.cuh"

// plan/src/kernel/mod.rs declares the same struct.
struct StitchGeometry {
    u32 first_frame, height, tiles_across, rows_per_tile, patches_down, patches_across, patch_pixels, patch_frames;
    float pixel_mean[3], pixel_std[3];
};

// One row of `axes`, as Axis::locate in plan/src/tiles.rs gives it.
struct __align__(16) Place {
    u32 tile, pixel, overlap, previous_pixel;
};

__device__ inline float fade(float from, float to, u32 position, u32 extent) {
    const float weight = (float)position / extent;
    return from * (1 - weight) + to * weight;
}

struct StitchParams {
    Matrix tiles, bias, axes, carry, y;
    StitchGeometry geometry;
};

// A thread takes one pixel of `y`.
extern "C" __global__ void stitch(const StitchParams p) {
    const Cell cell = thread_cell(p.y.cols / 3);
    if (cell.row >= p.y.rows) return;
    const StitchGeometry g = p.geometry;
    const u32 frame = cell.row / g.height, decoded_frame = g.first_frame + frame, side = g.patch_pixels;
    auto locate = [&](u32 first_row, u32 pixel) {
        return p.axes.data ? *(const Place*)p.axes.at<u32>(first_row + pixel, 0) : Place{0, pixel, 0, pixel};
    };
    const Place down = locate(0, cell.row % g.height), across = locate(g.height, cell.col);

#pragma unroll
    for (u32 channel = 0; channel < 3; channel++) {
        auto sample = [&](u32 tile_y, u32 pixel_y, u32 tile_x, u32 pixel_x) {
            const u32 patch_row = decoded_frame / g.patch_frames * g.patches_down + pixel_y / side;
            const u32 row =
                (tile_y * g.tiles_across + tile_x) * g.rows_per_tile + patch_row * g.patches_across + pixel_x / side;
            const u32 plane = channel * g.patch_frames + decoded_frame % g.patch_frames;
            const u32 col = (plane * side + pixel_y % side) * side + pixel_x % side;
            return load(p.tiles, row, col) + load(p.bias, 0, col);
        };
        float v = sample(down.tile, down.pixel, across.tile, across.pixel);
        if (down.pixel < down.overlap) {
            const float above = sample(down.tile - 1, down.previous_pixel, across.tile, across.pixel);
            v = fade(above, v, down.pixel, down.overlap);
        }
        // As in H3's original decoder, the tile to the left is taken as decoded, and not as blended with the one above
        // it.
        if (across.pixel < across.overlap) {
            const float left = sample(down.tile, down.pixel, across.tile - 1, across.previous_pixel);
            v = fade(left, v, across.pixel, across.overlap);
        }
        const u32 col = 3 * cell.col + channel;
        if (cell.row < p.carry.rows) v = fade(load(p.carry, cell.row, col), v, frame, p.carry.rows / g.height);
        if (p.y.dtype == U8) {
            const float level = __saturatef(v * g.pixel_std[channel] + g.pixel_mean[channel]);
            *p.y.at<unsigned char>(cell.row, col) = __float2uint_rn(level * 255);
        } else {
            store(p.y, cell.row, col, v);
        }
    }
}

struct PixelShuffleParams {
    Matrix x, y;
};

// A thread takes one pixel of `y`.
extern "C" __global__ void pixel_shuffle(const PixelShuffleParams p) {
    const Cell cell = thread_cell(p.y.cols / 3);
    if (cell.row >= p.y.rows) return;
    const u32 source = cell.row / 2 * (p.y.cols / 6) + cell.col / 2, corner = cell.row % 2 * 2 + cell.col % 2;
    UNROLLED(colour, 3) {
        const float level = __saturatef(load(p.x, source, 4 * colour + corner));
        *p.y.at<unsigned char>(cell.row, 3 * cell.col + colour) = __float2uint_rn(level * 255);
    }
}
