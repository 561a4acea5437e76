// Eight neighbouring elements of a row, as they lie in memory.
#pragma once

#include <cstdint>

#include "cuda/ptx/convert.cuh"
#include "cuda/ptx/packed.cuh"
#include "plan/row_cast_plan.h"

namespace octavo::cuda {

template <typename T>
struct Chunk {
  static constexpr int kPerWord = sizeof(std::uint32_t) / sizeof(T);
  static constexpr int kWords = kChunkLength / kPerWord;
  /// The alignment that the widest access to a chunk needs.
  static constexpr int kAlignment = kWords == 2 ? 8 : 16;

  std::uint32_t words[kWords] = {};

  __device__ static bool is_aligned(const T* address) {
    return reinterpret_cast<std::uintptr_t>(address) % kAlignment == 0;
  }

  __device__ static Chunk load_aligned(const T* from) {
    Chunk chunk;
    if constexpr (kWords == 2) {
      const uint2 both = *reinterpret_cast<const uint2*>(from);
      chunk.words[0] = both.x;
      chunk.words[1] = both.y;
    } else {
#pragma unroll
      for (int i = 0; i < kWords; i += 4) {
        const uint4 four = reinterpret_cast<const uint4*>(from)[i / 4];
        chunk.words[i] = four.x;
        chunk.words[i + 1] = four.y;
        chunk.words[i + 2] = four.z;
        chunk.words[i + 3] = four.w;
      }
    }
    return chunk;
  }

  /// Loads only the first 16 bytes.
  __device__ static Chunk load_head(const T* from) {
    const uint4 four = *reinterpret_cast<const uint4*>(from);
    return {{four.x, four.y, four.z, four.w}};
  }

  /// Loads element by element. Those from `count` on are zero.
  __device__ static Chunk gather(const T* from, std::int64_t stride, int count) {
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < kChunkLength; ++i, from += stride) {
      if (i < count)
        chunk.words[i / kPerWord] |= Word{*reinterpret_cast<const Bits*>(from)} << shift(i);
    }
    return chunk;
  }

  __device__ void store_aligned(T* to) const {
    if constexpr (kWords == 2) {
      *reinterpret_cast<uint2*>(to) = {words[0], words[1]};
    } else {
#pragma unroll
      for (int i = 0; i < kWords; i += 4) {
        reinterpret_cast<uint4*>(to)[i / 4] = {words[i], words[i + 1], words[i + 2], words[i + 3]};
      }
    }
  }

  /// Stores the first `count` elements at any address.
  __device__ void store(T* to, int count) const {
    if (count >= kChunkLength && is_aligned(to)) {
      store_aligned(to);
    } else {
      scatter(*this, to, min(count, int{kChunkLength}));
    }
  }

  __device__ float operator[](int i) const {
    if constexpr (std::is_same_v<T, float>) {
      return float_from_bits(words[i]);
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      return float_from_bits(i % 2 == 0 ? words[i / 2] << 16 : words[i / 2] & 0xFFFF0000);
    } else if constexpr (Fp8<T>) {
      const auto pair = static_cast<std::uint16_t>(words[i / 4] >> (i / 2 % 2 * 16));
      return to_float(
          Float16{static_cast<std::uint16_t>(ptx::widen_pair<T>(pair) >> (i % 2 * 16))});
    } else {
      return to_float(T{static_cast<Bits>(words[i / 2] >> shift(i))});
    }
  }

  /// Rounds `value(0)` to `value(7)`.
  template <typename Value>
  __device__ static Chunk from(const Value& value) {
    Chunk chunk;
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      const int i = word * kPerWord;
      if constexpr (Fp8<T>) {
        chunk.words[word] = ptx::join(ptx::pack_pair<T>(value(i), value(i + 1)),
                                      ptx::pack_pair<T>(value(i + 2), value(i + 3)));
      } else if constexpr (kPerWord == 2) {
        chunk.words[word] = ptx::pack_pair<T>(value(i), value(i + 1));
      } else {
        chunk.words[word] = bits_of(value(i));
      }
    }
    return chunk;
  }

  /// Shifts out the first word, and appends `word`.
  __device__ void push_back(std::uint32_t word) {
#pragma unroll
    for (int i = 1; i < kWords; ++i) words[i - 1] = words[i];
    words[kWords - 1] = word;
  }

  /// The first 16 bytes, padded with zeros if the chunk is shorter.
  __device__ uint4 head() const {
    if constexpr (kWords == 2) {
      return {words[0], words[1], 0, 0};
    } else {
      return {words[0], words[1], words[2], words[3]};
    }
  }

  /// The chunk that starts `bytes` into this one, fewer than kAlignment, and runs on into `next`.
  __device__ Chunk shifted(uint4 next, int bytes) const {
    Word run[kWords + 4];
#pragma unroll
    for (int i = 0; i < kWords; ++i) run[i] = words[i];
    run[kWords] = next.x;
    run[kWords + 1] = next.y;
    run[kWords + 2] = next.z;
    run[kWords + 3] = next.w;
    // Registers can't be indexed at run time, so each bit of the distance is a round of selects.
#pragma unroll
    for (int i = 0; i < kWords + 2; ++i)
      run[i] = kAlignment > 8 && (bytes & 8) != 0 ? run[i + 2] : run[i];
#pragma unroll
    for (int i = 0; i < kWords + 1; ++i) run[i] = (bytes & 4) != 0 ? run[i + 1] : run[i];
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      chunk.words[i] = kPerWord == 1 ? run[i] : __funnelshift_r(run[i], run[i + 1], bytes * 8);
    }
    return chunk;
  }

  /// Works on packed words to stay cheap: ptxas turns a branch around this into predicates, and so
  /// always runs it.
  __device__ void turn_infinities_to_nan() {
#pragma unroll
    for (Word& word : words) word = ptx::Packed<T>::infinities_to_nan(word);
  }

  /// Zeroes the elements from `count` on.
  __device__ void keep_first(int count) {
    if (count >= kChunkLength) return;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const int bits = max(count - i * kPerWord, 0) * 8 * int{sizeof(T)};
      words[i] &= __funnelshift_lc(0xFFFFFFFF, 0, bits);
    }
  }

  /// Zeroes the elements before `count`.
  __device__ void drop_first(int count) {
    Chunk dropped = *this;
    dropped.keep_first(count);
#pragma unroll
    for (int i = 0; i < kWords; ++i) words[i] ^= dropped.words[i];
  }

  /// Makes the compiler unpack the words again at their next use, and not hold on to eight floats.
  __device__ void keep_packed() {
#pragma unroll
    for (std::uint32_t& word : words) asm volatile("" : "+r"(word));
  }

 private:
  using Word = std::uint32_t;
  using Bits = std::conditional_t<kPerWord == 4, std::uint8_t,
                                  std::conditional_t<kPerWord == 2, std::uint16_t, Word>>;

  static constexpr int shift(int i) { return i % kPerWord * 8 * sizeof(T); }

  /// The unaligned store. Inlined, this rare path would take registers from the common one.
  __device__ __noinline__ static void scatter(Chunk chunk, T* to, int count) {
    auto* const elements = reinterpret_cast<Bits*>(to);
    __builtin_assume(__isGlobal(elements));
    // The codec's rows are aligned only to words.
    if (count % kPerWord == 0 && reinterpret_cast<std::uintptr_t>(to) % sizeof(Word) == 0) {
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        if (i * kPerWord < count) reinterpret_cast<Word*>(elements)[i] = chunk.words[i];
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kChunkLength; ++i) {
      if (i < count) elements[i] = static_cast<Bits>(chunk.words[i / kPerWord] >> shift(i));
    }
  }
};

/// Loads the first `count` elements of a chunk of any alignment and stride. With `has_neighbours`,
/// the chunks on both its sides can be read too. Inlined, this rare path would take registers from
/// the common one.
template <typename T>
__device__ __noinline__ Chunk<T> load_unaligned(const void* first_element, std::int64_t stride,
                                                int count, bool has_neighbours) {
  // The pointer is void* because nvcc 13.0 emits a broken call for this if it points to FP8 codes.
  __builtin_assume(__isGlobal(first_element));
  const auto* const from = static_cast<const T*>(first_element);
  if (stride == 1 && has_neighbours) {
    const int bytes =
        static_cast<int>(reinterpret_cast<std::uintptr_t>(from) % Chunk<T>::kAlignment);
    const T* const aligned = from - bytes / int{sizeof(T)};
    const Chunk<T> next = Chunk<T>::load_aligned(aligned + kChunkLength);
    return Chunk<T>::load_aligned(aligned).shifted(next.head(), bytes);
  }
  // Gather a word at a time, to save registers.
  Chunk<T> chunk;
#pragma unroll 1
  for (int first = 0; first < kChunkLength; first += Chunk<T>::kPerWord) {
    chunk.push_back(
        Chunk<T>::gather(from + first * stride, stride, min(count - first, int{Chunk<T>::kPerWord}))
            .words[0]);
  }
  return chunk;
}

/// How many of `wanted` elements lie inside an axis of `length`, from `first` on. Past the end the
/// count is negative, down to -kChunkLength.
__device__ inline int count_inside(std::int64_t first, std::int64_t length, int wanted) {
  return static_cast<int>(
      max(min(length - first, std::int64_t{wanted}), std::int64_t{-kChunkLength}));
}

}  // namespace octavo::cuda
