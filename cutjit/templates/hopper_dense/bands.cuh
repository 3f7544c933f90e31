// The order of a persistent kernel's tiles.
//
// A wave of tiles reads least when it is square, so the grid is walked in bands of several lines. CUTLASS's
// swizzle does that too, but pads both sides of the grid to a multiple of the band, and computes the padding.
// Here the last band is narrower instead.
#pragma once

#include <cutlass/gemm/kernel/tile_scheduler.hpp>

namespace cutjit::builder {

// CUTLASS's scheduler runs without a swizzle, and each tile that it names is moved to its place in a band.
template <class ClusterShape>
class Bands : public cutlass::gemm::kernel::detail::PersistentTileSchedulerSm90 {
  using Base = PersistentTileSchedulerSm90;

 public:
  struct Params : Base::Params {
    uint32_t band_lines;  // A power of two.
  };

  template <class ProblemShape, class TileShape, class... Rest>
  static Params to_underlying_arguments(ProblemShape shape, TileShape tile, ClusterShape cluster,
                                        cutlass::KernelHardwareInfo const& hardware,
                                        Arguments const& arguments, Rest... rest) {
    Arguments const in_lines{1, arguments.raster_order};
    return {Base::to_underlying_arguments(shape, tile, cluster, hardware, in_lines, rest...),
            uint32_t(arguments.max_swizzle_size)};
  }

  CUTLASS_DEVICE explicit Bands(Params const& params) : Base(params), band_lines_(params.band_lines) {}

  CUTLASS_DEVICE WorkTileInfo get_current_work() const {
    WorkTileInfo tile = Base::get_current_work();
    auto const& grid = scheduler_params;
    if (!tile.is_valid()) return tile;
    if (grid.raster_order_ == RasterOrder::AlongN) {
      move<kClusterM, kClusterN>(tile.M_idx, tile.N_idx, grid.problem_tiles_m_, grid.problem_tiles_n_);
    } else {
      move<kClusterN, kClusterM>(tile.N_idx, tile.M_idx, grid.problem_tiles_n_, grid.problem_tiles_m_);
    }
    return tile;
  }

  CUTLASS_DEVICE WorkTileInfo initial_work_tile_info(ClusterShape) const { return get_current_work(); }

  template <class... Unused>
  CUTLASS_DEVICE auto fetch_next_work(WorkTileInfo, Unused const&...) {
    advance_to_next_work();
    return cute::make_tuple(get_current_work(), true);
  }

 private:
  static constexpr uint32_t kClusterM = cute::size<0>(ClusterShape{}),
                            kClusterN = cute::size<1>(ClusterShape{});

  // `across` and `along` count tiles. The grid has `lines` of `length` clusters, each Across x Along tiles.
  template <uint32_t Across, uint32_t Along>
  CUTLASS_DEVICE void move(int& across, int& along, uint32_t lines, uint32_t length) const {
    uint32_t const line = across / Across, first_line = line & -band_lines_;
    uint32_t const in_band = (line - first_line) * length + along / Along;
    uint32_t const band_lines = min(band_lines_, lines - first_line);
    across = (first_line + in_band % band_lines) * Across + across % Across;
    along = in_band / band_lines * Along + along % Along;
  }

  uint32_t band_lines_;
};

struct BandedScheduler {};

}  // namespace cutjit::builder

template <class TileShape, class ClusterShape, uint32_t Stages>
struct cutlass::gemm::kernel::detail::TileSchedulerSelector<
    cutjit::builder::BandedScheduler, cutlass::arch::Sm90, TileShape, ClusterShape, Stages> {
  using Scheduler = cutjit::builder::Bands<ClusterShape>;
};
