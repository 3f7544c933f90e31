// gemm: fp8_1x128 x fp8_128x128 -> bfloat16 on sm_100a, through CUTLASS's collective builders.
#define CUTLASS_ENABLE_GDC_FOR_SM90
#define CUTLASS_ENABLE_GDC_FOR_SM100
#include "builder/prelude.cuh"
#include <cutlass/detail/blockwise_scale_layout.hpp>
#include <cutlass/detail/sm100_tmem_helper.hpp>
#include <cutlass/gemm/collective/sm100_mma_warpspecialized_blockwise_scaling.hpp>
#include <cutlass/gemm/collective/builders/sm100_umma_builder.inl>
#include <cutlass/gemm/collective/builders/sm100_blockwise_umma_builder.inl>
#include <cutlass/gemm/kernel/sm100_gemm_tma_warpspecialized_mma_transform.hpp>
#include "builder/gemm.cuh"

namespace builder = cutjit::builder;
namespace epilogue = cutlass::epilogue;
namespace gemm = cutlass::gemm;
namespace layout = cutlass::layout;
using cute::Int, cute::Shape;

using TileShape = Shape<Int<128>, Int<128>, Int<128>>;
using ClusterShape = Shape<Int<1>, Int<1>, Int<1>>;
using ElementD = cutlass::bfloat16_t;
using Scales = cutlass::detail::Sm1xxBlockwiseScaleConfig<1, 128, 128, cute::UMMA::Major::K, cute::UMMA::Major::K>;

struct Epilogue {
  using Operands = cutjit::epilogue::Operands<>;
  static constexpr auto kGating = cutjit::Gating::kNone;

  static __device__ __forceinline__ float apply(float acc) {
    return acc;
  }
};

using Parts = cutjit::epilogue::Parts<128, 128, 4, cutjit::Grouping::kNone, 1>;

using Fusion = epilogue::fusion::Sm90EVT<
    builder::Evaluate<Epilogue, ElementD>,
    epilogue::fusion::Sm90AccFetch>;

using CollectiveEpilogue = epilogue::collective::CollectiveBuilder<
    cutlass::arch::Sm100, cutlass::arch::OpClassTensorOp, TileShape, ClusterShape,
    epilogue::collective::EpilogueTileAuto, float, float,
    void, layout::RowMajor, 8, ElementD, layout::RowMajor, 8,
    epilogue::TmaWarpSpecialized1Sm, Fusion>::CollectiveOp;

using CollectiveMainloop = gemm::collective::CollectiveBuilder<
    cutlass::arch::Sm100, cutlass::arch::OpClassTensorOp,
    cutlass::float_e4m3_t, cute::tuple<layout::RowMajor, Scales::LayoutSFA>, 16,
    cutlass::float_e4m3_t, cute::tuple<layout::ColumnMajor, Scales::LayoutSFB>, 16,
    float, TileShape, ClusterShape, gemm::collective::StageCount<6>,
    gemm::KernelTmaWarpSpecializedBlockwise1SmSm100>::CollectiveOp;

struct Kernel : gemm::kernel::GemmUniversal<
    Shape<int, int, int, int>, CollectiveMainloop, CollectiveEpilogue, gemm::PersistentScheduler> {};
static_assert(Kernel::SharedStorageSize <= 219136, "cutjit underestimated the shared memory");

__global__ void __launch_bounds__(Kernel::MaxThreadsPerBlock, 1)
sm100_blockwise(__grid_constant__ builder::Params<Kernel> const params) { builder::run(params); }

using Operation = builder::Gemm<Kernel, sm100_blockwise, Epilogue, Parts>;
constexpr builder::TileOrder kOrder{builder::Raster::Heuristic, /*swizzle=*/0, /*split_k=*/1};
#include "builder/exports.cuh"
