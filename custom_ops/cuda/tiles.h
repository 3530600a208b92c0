// The shapes into which the GEMM can cut a layer. Sums of integers are the same in all of them.
#pragma once

namespace qonnx::cuda {

// A block has a warp for each part of its pixels by channels, and that for each of `kSlices` slices
// of the depth. Its three stages must fit the 48 KB of shared memory that need no request.
template <int kPixelCount, int kChannelCount, int kWarpPixelCount, int kSliceCount, int kBlocks>
struct TileShape {
  static constexpr int kPixels = kPixelCount, kChannels = kChannelCount, kSlices = kSliceCount;
  static constexpr int kWarpPixels = kWarpPixelCount, kWarpChannels = 32;
  // As many as the registers of a multiprocessor can serve.
  static constexpr unsigned kMostResidentBlocks = kBlocks;
};

// For many pixels and channels, since it loads the least for each product.
using LargeTile = TileShape<128, 128, 64, 1, 2>;
using MediumTile = TileShape<128, 64, 64, 1, 3>;
// For one small image, which would leave most multiprocessors without a block.
using SmallTile = TileShape<32, 32, 32, 4, 2>;

// Calls body(shape) for the tile of that index, in the order of kGpuTiles.
template <typename Body>
void WithTile(int index, Body body) {
  index == 0 ? body(MediumTile{}) : index == 1 ? body(LargeTile{}) : body(SmallTile{});
}

// Of one multiprocessor of the generation that is being compiled for.
#if __CUDA_ARCH__ == 750
inline constexpr unsigned kSharedBytes = 64 << 10;
#elif __CUDA_ARCH__ == 860 || __CUDA_ARCH__ == 890 || __CUDA_ARCH__ >= 1200
inline constexpr unsigned kSharedBytes = 100 << 10;
#else
inline constexpr unsigned kSharedBytes = 164 << 10;
#endif

}  // namespace qonnx::cuda
