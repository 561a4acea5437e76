// Which thread takes which features of q and k, in both passes of the rotary embedding.
//
// A *lane* holds two pieces of a head, chosen so that it has both partners of each rotated pair. A
// *team* is the lanes that share a norm's statistics: those of one head, or of all heads. It keeps
// its features through a *run* of tokens. A block is some teams of one tensor.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "plan/divisor.h"
#include "plan/layout.h"
#include "plan/row_cast_plan.h"

namespace octavo {

inline constexpr int kRotaryTensors = 2;
inline constexpr int kLanePieces = 2;
inline constexpr int kLaneFeatures = kLanePieces * kChunkLength;
inline constexpr int kMaxHeadSize = 1024;
/// A team stays in one block. At 128 registers each, these threads fill a multiprocessor.
inline constexpr int kMaxTeamThreads = 512;
/// Over all tokens of a tensor. Teams are numbered in 31 bits, with room for a last block.
inline constexpr std::int64_t kMaxRotaryHeads = std::int64_t{1} << 30;

/// Up to a chunk of neighbouring features.
struct HeadPiece {
  int begin = 0;
  int count = 0;
};

struct LanePieces {
  std::array<HeadPiece, kLanePieces> pieces;
  bool rotates = false;
};

/// Lanes of a head of 128 whose first 96 features are rotated in halves, by chunks:
///
///   0 1 2 3 4 5 | 0 1 2 3 4 5 | 6 7 | 6 7
struct HeadLayout {
  int size = 0;
  int rotary_size = 0;       ///< even; later features pass through
  bool pairs = false;        ///< partners are 2i and 2i + 1, and not i and i + rotary_size / 2
  bool half_tables = false;  ///< partners share one entry of the tables

  constexpr int rotary_lanes() const { return ceil_div(rotary_size, kLaneFeatures); }
  constexpr int lanes() const {
    return rotary_lanes() + ceil_div(size - rotary_size, kLaneFeatures);
  }

  /// Whether each piece is empty, or a whole chunk that starts at a multiple of its length.
  constexpr bool has_whole_chunks() const {
    return size % kChunkLength == 0 && rotary_size % (pairs ? kChunkLength : kLaneFeatures) == 0;
  }

  /// Whether a piece's entries of the tables are half a chunk, which is read element by element.
  /// They are often every other float of a complex table.
  constexpr bool gathers_tables() const { return pairs && half_tables; }

  constexpr LanePieces lane(int index) const {
    const bool rotates = index < rotary_lanes();
    const int begin = rotates ? 0 : rotary_size;
    const int end = rotates ? rotary_size : size;
    const int half =
        rotates && !pairs ? rotary_size / 2 : ceil_div(end - begin, kLaneFeatures) * kChunkLength;
    const int first = begin + (rotates ? index : index - rotary_lanes()) * kChunkLength;
    return {{piece(first, std::min(begin + half, end)), piece(first + half, end)}, rotates};
  }

  /// The entries of the tables for one of a lane's pieces.
  constexpr HeadPiece table_piece(const LanePieces& lane, int index) const {
    if (!lane.rotates) return {};
    const HeadPiece own = lane.pieces[index];
    if (!half_tables) return own;
    return pairs ? HeadPiece{own.begin / 2, own.count / 2} : lane.pieces[0];
  }

 private:
  static constexpr HeadPiece piece(int begin, int end) {
    return {begin, std::max(std::min(end - begin, int{kChunkLength}), 0)};
  }
};

struct Team {
  int run = 0;  ///< counted over all batches
  int batch = 0;
  int first_token = 0;
  int tokens = 0;  ///< 0 for a team that only fills the last block
  int first_head = 0;
};

/// The sizes of q and k, which differ only in their numbers of heads. An absent one has none.
struct RotaryShape {
  std::int64_t batches = 0;
  std::int64_t tokens = 0;
  std::array<std::int64_t, kRotaryTensors> heads{};
  HeadLayout layout;
  bool over_all_heads = false;
};

struct RotaryPlan {
  struct Tensor {
    int heads_per_team = 1;
    Divisor teams_per_run;
    int blocks = 0;
  };

  HeadLayout layout;
  Divisor lanes_per_head;
  int team_threads = 1;  ///< a power of two, or whole warps
  int teams_per_block = 1;
  int tokens = 0;  ///< of a batch, which no run leaves
  int run_length = 1;
  Divisor runs_per_batch;
  int runs = 0;
  std::array<Tensor, kRotaryTensors> tensors;

  constexpr int blocks() const { return tensors[0].blocks + tensors[1].blocks; }
  /// The grid has the blocks of the first tensor, and then those of the second.
  constexpr int tensor_of(int grid_block) const { return grid_block < tensors[0].blocks ? 0 : 1; }
  constexpr int block_in_tensor(int grid_block) const {
    return grid_block - tensor_of(grid_block) * tensors[0].blocks;
  }

  /// Neighbouring teams have the heads of one run, and so read the same rows of the tables.
  constexpr Team team(int grid_block, int index) const {
    const Divisor& teams_per_run = tensors[tensor_of(grid_block)].teams_per_run;
    const int number = block_in_tensor(grid_block) * teams_per_block + index;
    const int run = static_cast<int>(teams_per_run.quotient(number));
    if (run >= runs) return {};
    const int first_token = static_cast<int>(runs_per_batch.remainder(run)) * run_length;
    return {run, static_cast<int>(runs_per_batch.quotient(run)), first_token,
            std::min(run_length, tokens - first_token),
            static_cast<int>(teams_per_run.remainder(number))};
  }

  /// Which of its team's heads a thread has.
  constexpr int head_in_team(int thread) const {
    return static_cast<int>(lanes_per_head.quotient(thread));
  }

  /// A thread that only rounds its team up has no features.
  constexpr LanePieces lane(int grid_block, int thread) const {
    if (head_in_team(thread) >= tensors[tensor_of(grid_block)].heads_per_team) return {};
    return layout.lane(static_cast<int>(lanes_per_head.remainder(thread)));
  }
};

/// Whether the jobs take such heads. `heads_per_team` is 1, except under a norm over all heads.
bool can_rotate(std::int64_t head_size, std::int64_t rotary_size, std::int64_t heads_per_team);

/// Makes runs so long that all blocks are on the GPU at once, if the batches are few enough. That
/// spreads a thread's index arithmetic over many tokens, and leaves few partial sums.
RotaryPlan plan_rotary(const RotaryShape& shape, int multiprocessors);

}  // namespace octavo
