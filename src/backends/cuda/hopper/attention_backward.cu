// Attention backward, for heads of 64 in bf16, with no atomics and no stored scores. One kernel owns queries and one
// owns keys, so the scores and their gradients are computed twice: seven products where sharing needs five.
// Floor   64 x 1,024 tokens, 12 heads: 0.55 ms for the seven at 700 TFLOP/s.
#include "backends/cuda/hopper/attention.cuh"
#include "backends/cuda/hopper/kernels.h"

namespace lmsmith::cuda::hopper {
namespace {

using Stream = TileStream<3>;
constexpr int kOwnBytes = 2 * kTileBytes;

// What the first kernel leaves for the second, for each tile of queries; with choices, for each tile of keys too.
struct QueryNotes {
  float shift[kTile];     // the log sum, in base 2; infinite for a query that has not chosen these keys
  float expected[kTile];  // d_out . out
};

struct Arguments {
  AttentionShape shape;
  const sparse::Choice* choices;
  int notes_per_tile;
  const Bf16* out;
  const Bf16* d_out;
  const float* log_sum;
  QueryNotes* notes;
  Destination d_qkv;

  __device__ QueryNotes* notes_of(int64_t query_tile, int key_tile) const {
    return notes + query_tile * notes_per_tile + min(key_tile, notes_per_tile - 1);
  }
};

// The gradients of a pair of scores, short of the scale, from those of their weights.
__device__ uint32_t score_gradients(uint32_t weights, float low, float high) {
  const __nv_bfloat162 product = reinterpret_cast<const __nv_bfloat162&>(weights) * __floats2bfloat162_rn(low, high);
  return reinterpret_cast<const uint32_t&>(product);
}

__device__ void row_dots(float (&dots)[2], const Rounded& a, const Rounded& b) {
  dots[0] = dots[1] = 0;
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const float2 x = __bfloat1622float2(reinterpret_cast<const __nv_bfloat162&>(a[i]));
    const float2 y = __bfloat1622float2(reinterpret_cast<const __nv_bfloat162&>(b[i]));
    dots[i % 2] += x.x * y.x + x.y * y.y;
  }
  for (float& dot : dots) dot = warp_reduce(dot, 4);
}

__global__ void __launch_bounds__(QueryBlock::kTeams* kWarpgroup, 2)
    query_kernel(const __grid_constant__ CUtensorMap map, const __grid_constant__ CUtensorMap d_out_map,
                 const __grid_constant__ Arguments args) {
  const QueryBlock block(args.shape);
  const uint32_t own = shared_start() + Stream::kBytes;
  const Stream stream(shared_start(), own + 2 * kOwnBytes, block.turns);
  const auto fetch = [&](int turn) {
    block.fetch_turn(stream, map, turn, 2 * kOwnBytes);
    if (turn == 0) block.fetch_own(own, map, stream.filled(0));
    if (turn == 0) block.fetch_own(own + kOwnBytes, d_out_map, stream.filled(0));
  };
  const int64_t out_cols = args.shape.queries * kTile;
  const int64_t tile_index = block.tile_index(args.shape);
  Rounded d_out;
  Rounded out;
  load_tile(d_out, args.d_out + block.own_row() * out_cols + block.head * kTile, out_cols);
  load_tile(out, args.out + block.own_row() * out_cols + block.head * kTile, out_cols);
  const float shift[2] = {args.log_sum[tile_index * kTile + tile_row(0)] * kLog2E,
                          args.log_sum[tile_index * kTile + tile_row(1)] * kLog2E};
  const Chosen chosen(args.choices, tile_index);
  const auto shift_for = [&](int half, int key_tile) { return chosen.has(half, key_tile) ? shift[half] : INFINITY; };
  stream.start(fetch);
  float expected[2];
  row_dots(expected, d_out, out);
  for (int tile = lane() % 4; block.writes() && tile < min(block.own_tile + 1, args.notes_per_tile); tile += 4) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      args.notes_of(tile_index, tile)->shift[tile_row(half)] = shift_for(half, tile);
      args.notes_of(tile_index, tile)->expected[tile_row(half)] = expected[half];
    }
  }

  Sums d_queries = {};
  pin(d_queries);
#pragma unroll 1
  for (int turn = 0; turn <= block.own_tile; ++turn) {
    Sums scores;
    Sums d_weights;
    stream.await(turn);
    start_comparing(scores, own + block.team * kTileBytes, stream.tile(turn, 0));
    start_comparing(d_weights, own + kOwnBytes + block.team * kTileBytes, stream.tile(turn, 1));
    stream.refill(turn, fetch);
    await_products<1>();
    pin(scores);
#pragma unroll
    for (int i = 0; i < 32; ++i) scores[i] = fast_exp2(fmaf(scores[i], kExponentScale, -shift_for(i / 2 % 2, turn)));
    if (turn == block.own_tile) {
#pragma unroll
      for (int i = 0; i < 32; ++i) scores[i] = tile_col(i) <= tile_row(i / 2 % 2) ? scores[i] : 0;
    }
    await_products<0>();
    pin(d_weights);
#pragma unroll
    for (int i = 0; i < 32; ++i) scores[i] *= d_weights[i] - expected[i / 2 % 2];
    Rounded d_scores;
    round_tile(d_scores, scores);
    start_mixing(d_queries, d_scores, stream.tile(turn, 0));
    await_products<0>();
    stream.release(turn);
  }
  pin(d_queries);
  write_queries<DType::e5m2>(args.d_qkv, block, stream.tile(0, 0), d_queries, kScoreScale, kScoreScale);
}

constexpr int kNotesBytes = 3 * sizeof(QueryNotes);

// Here a tile's rows are keys and its columns queries. A turn is one tile of one of the query heads that share the key.
__global__ void __launch_bounds__(kWarpgroup, 3)
    key_value_kernel(const __grid_constant__ CUtensorMap map, const __grid_constant__ CUtensorMap d_out_map,
                     const __grid_constant__ Arguments args) {
  const AttentionShape& shape = args.shape;
  const Assignment job(shape.sequences, shape.keys);
  const int sharing = shape.queries / shape.keys;
  const int turns = (job.ranks - job.rank) * sharing;
  const int own_row = job.sequence * shape.length + job.rank * kTile;
  const int key_col = (shape.queries + job.head) * kTile;

  const uint32_t own = shared_start() + Stream::kBytes;
  const uint32_t notes = own + kOwnBytes;
  const Stream stream(shared_start(), notes + kNotesBytes, turns);
  const auto fetch = [&](int turn) {
    const Barrier filled = stream.filled(turn);
    const int tile = sharing == 1 ? turn : turn / sharing;
    const int head = job.head * sharing + turn - tile * sharing;
    filled.arrive_expecting(2 * kTileBytes + static_cast<int>(sizeof(QueryNotes)) + (turn == 0 ? kOwnBytes : 0));
    if (turn == 0) load_box(own, map, key_col, own_row, filled);
    if (turn == 0) load_box(own + kTileBytes, map, key_col + shape.keys * kTile, own_row, filled);
    load_box(stream.tile(turn, 0), map, head * kTile, own_row + tile * kTile, filled);
    load_box(stream.tile(turn, 1), d_out_map, head * kTile, own_row + tile * kTile, filled);
    load_bytes(notes + Stream::stage(turn) * sizeof(QueryNotes),
               args.notes_of((job.sequence * shape.queries + head) * job.ranks + job.rank + tile, job.rank),
               sizeof(QueryNotes), filled);
  };
  stream.start(fetch);

  Sums d_keys = {};
  Sums d_values = {};
  pin(d_keys);
  pin(d_values);
#pragma unroll 1
  for (int turn = 0; turn < turns; ++turn) {
    const uint32_t note = notes + Stream::stage(turn) * sizeof(QueryNotes) + tile_col(0) * sizeof(float);
    Sums scores;
    Sums d_weights;
    stream.await(turn);
    start_comparing(scores, own, stream.tile(turn, 0));
    start_comparing(d_weights, own + kTileBytes, stream.tile(turn, 1));
    stream.refill_together(turn, fetch);
    await_products<1>();
    pin(scores);
#pragma unroll
    for (int group = 0; group < 8; ++group) {
      const float2 shift = load_shared_pair(note + 8 * group * sizeof(float));
#pragma unroll
      for (int i = 4 * group; i < 4 * group + 4; ++i)
        scores[i] = fast_exp2(fmaf(scores[i], kExponentScale, i % 2 == 0 ? -shift.x : -shift.y));
    }
    if (turn < sharing) {
#pragma unroll
      for (int i = 0; i < 32; ++i) scores[i] = tile_row(i / 2 % 2) <= tile_col(i) ? scores[i] : 0;
    }
    Rounded weights;
    round_tile(weights, scores);
    start_mixing(d_values, weights, stream.tile(turn, 1));
    await_products<1>();
    pin(d_weights);
    Rounded d_scores;
#pragma unroll
    for (int group = 0; group < 8; ++group) {
      const float2 expected = load_shared_pair(note + (kTile + 8 * group) * sizeof(float));
#pragma unroll
      for (int i = 2 * group; i < 2 * group + 2; ++i) {
        d_scores[i] = score_gradients(weights[i], d_weights[2 * i] - expected.x, d_weights[2 * i + 1] - expected.y);
      }
    }
    start_mixing(d_keys, d_scores, stream.tile(turn, 0));
    await_products<0>();
  }
  pin(d_keys);
  pin(d_values);

  __syncthreads();
  stage_result(stream.tile(0, 0), d_keys, kScoreScale, kScoreScale);
  stage_result(stream.tile(0, 1), d_values, 1, 1);
  __syncthreads();
  write_piece<DType::e5m2>(args.d_qkv, stream.tile(0, 0) + warp() * kPieceBytes, own_row + warp() % 2 * kPieceRows,
                           key_col + warp() / 2 * shape.keys * kTile);
}

}  // namespace

void attend_backward(const AttentionBackward& op, Context& context, const sparse::Choice* choices) {
  constexpr int kStreamBytes = 1024 + Stream::kBytes + kOwnBytes + Stream::kBarrierBytes;
  const int64_t tiles = op.qkv.rows / kTile;
  ScratchPieces scratch(context);
  const int64_t notes_per_tile = choices == nullptr ? 1 : op.length / kTile;
  const Arguments args{AttentionShape::of(op),
                       choices,
                       static_cast<int>(notes_per_tile),
                       op.out.data<Bf16>(),
                       op.d_out.data<Bf16>(),
                       op.log_sum.data<float>(),
                       scratch.take<QueryNotes>(tiles * op.heads.queries * notes_per_tile),
                       Destination::of(op.d_qkv, op.also, scratch)};
  const CUtensorMap map = tensor_map(op.qkv, kTile);
  const CUtensorMap d_out_map = tensor_map(op.d_out, kTile);
  launch_tiles(context, query_kernel,
               {QueryBlock::count_for(op), QueryBlock::kTeams * kWarpgroup, kStreamBytes + kOwnBytes}, map, d_out_map,
               args);
  launch_tiles(context, key_value_kernel, {dim3(tiles * op.heads.keys), kWarpgroup, kStreamBytes + kNotesBytes}, map,
               d_out_map, args);
  args.d_qkv.finish(context, op.also);
}

}  // namespace lmsmith::cuda::hopper
