#include "harness/sparse_tensor.h"

#include <cstdint>
#include <string>

namespace octavo::test {
namespace {

Shape shape_of_bytes(Shape stack, std::int64_t steps) {
  return {steps, stack.batches * stack.rows, 32};
}

/// The byte that holds a group's nibble.
Index byte_of(Index group, Shape stack) {
  constexpr int kWordOfEightGroups[] = {0, 4, 1, 5, 2, 6, 3, 7};
  return {group.column / 64, group.batch * stack.rows + group.row,
          4 * kWordOfEightGroups[group.column % 64 / 8] + group.column % 8 / 2};
}

Array bytes_of(const Nibbles& nibbles) {
  Array bytes(DType::e4m3, shape_of_bytes(nibbles.shape, nibbles.shape.columns / 64));
  for_each_index(nibbles.shape, [&](Index group) {
    bytes[byte_of(group, nibbles.shape)] |= nibbles[group] << group.column % 2 * 4;
  });
  return bytes;
}

/// Shows a nibble by its places: 13 for the second and the fourth.
Array in_digits(const Array& bytes, Shape groups) {
  return Array::generate(DType::float32, groups, [&](Index group) {
    const std::uint32_t nibble = bytes[byte_of(group, groups)] >> group.column % 2 * 4 & 0xF;
    const std::uint32_t digits = 10 * (nibble % 4) + nibble / 4;
    return static_cast<float>(digits);
  });
}

}  // namespace

Nibbles draw_nibbles(Shape dense, Random& random) {
  return reference::largest_two(random.uniform(DType::float32, dense, 0, 1), Keep::value);
}

SparseArray prune_at_random(const Array& codes, const Array& scales, Random& random) {
  const Nibbles nibbles = draw_nibbles(codes.shape, random);
  return {codes.shape, {reference::packed(codes, nibbles), scales, Granularity::row}, nibbles};
}

MetadataTensor::MetadataTensor(DeviceKind device, Shape dense)
    : bytes_(device, DType::e4m3, shape_of_bytes(dense, (dense.columns + 255) / 256),
             guarded(kPacked)) {}

MetadataTensor::MetadataTensor(DeviceKind device, const Nibbles& nibbles)
    : bytes_(device, bytes_of(nibbles)) {}

Metadata MetadataTensor::metadata() const {
  return {static_cast<std::uint8_t*>(bytes_.view().data), bytes_.view().shape.rows};
}

Verdict MetadataTensor::holds(std::string_view name, const Nibbles& wanted) const {
  const Array bytes = bytes_of(wanted);
  Verdict as_stored = has_bits(std::string(name) + " by [step, row, byte]", bytes_, bytes);
  if (as_stored) return as_stored;
  const Tensor got(DeviceKind::cpu, in_digits(bytes_.read(), wanted.shape));
  return has_bits(std::string(name) + " by [batch, row, group], as two digits for the two places",
                  got, in_digits(bytes, wanted.shape)) &
         as_stored;
}

Verdict MetadataTensor::is_unwritten(std::string_view name) const {
  return test::is_unwritten(name, bytes_);
}

SparseTensor SparseTensor::poisoned(DeviceKind device, Shape shape, const Layout& scale_layout) {
  return {shape,
          QuantizedTensor::poisoned(device, DType::e4m3, SparseMatrix::kept_shape(shape),
                                    Granularity::row, guarded(kAligned), guarded(scale_layout)),
          {device, shape}};
}

SparseTensor SparseTensor::of(DeviceKind device, const SparseArray& array,
                              const Layout& code_layout, const Layout& scale_layout) {
  return {array.shape,
          QuantizedTensor::of(device, array.kept, code_layout, scale_layout),
          {device, array.nibbles}};
}

Verdict has_bits(std::string_view name, const SparseTensor& tensor, const SparseArray& wanted) {
  return tensor.metadata.holds(std::string(name) + "'s metadata", wanted.nibbles) &
         has_bits(name, tensor.kept, wanted.kept);
}

}  // namespace octavo::test
