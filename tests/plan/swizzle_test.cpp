#include "plan/swizzle.h"

#include <gtest/gtest.h>

#include <set>

namespace octavo::test {
namespace {

TEST(Swizzle, PermutesTheBytesOfEachRow) {
  for (int row = 0; row < 256; ++row) {
    std::set<int> offsets;
    for (int byte = 0; byte < kSwizzleRowBytes; ++byte) offsets.insert(swizzled_offset(row, byte));
    EXPECT_EQ(std::ssize(offsets), kSwizzleRowBytes) << "row " << row;
    EXPECT_EQ(*offsets.begin(), row * kSwizzleRowBytes);
    EXPECT_EQ(*offsets.rbegin(), (row + 1) * kSwizzleRowBytes - 1);
  }
}

TEST(Swizzle, SpreadsAColumnOfEightRowsOverAllBanks) {
  constexpr int kBanks = 32;
  constexpr int kBankBytes = 4;
  for (int top = 0; top < 16; ++top) {
    for (int piece = 0; piece < kSwizzleRowBytes; piece += 16) {
      std::set<int> banks;
      for (int row = top; row < top + 8; ++row) {
        for (int byte = piece; byte < piece + 16; ++byte) {
          banks.insert(swizzled_offset(row, byte) / kBankBytes % kBanks);
        }
      }
      EXPECT_EQ(std::ssize(banks), kBanks) << "from row " << top << ", byte " << piece;
    }
  }
}

TEST(Swizzle, FlipsBitsFourToSixOfAnAddressByBitsSevenToNineAsTmaDoes) {
  for (int address = 0; address < 4 * kSwizzleAlignment; ++address) {
    ASSERT_EQ(swizzled_offset(address / kSwizzleRowBytes, address % kSwizzleRowBytes),
              address ^ ((address >> 3) & 0x70));
  }
}

}  // namespace
}  // namespace octavo::test
