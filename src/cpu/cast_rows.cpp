#include <algorithm>
#include <cstdint>
#include <cstring>

#include "cpu/jobs.h"
#include "cpu/regions.h"
#include "cpu/shared_amax.h"
#include "cpu/strided.h"

namespace octavo::cpu {
namespace {

/// The next row is prefetched while this one is encoded, in pieces that don't flood the load queue.
constexpr int kPieceLength = 256;

/// A longer row is split among threads, unless the cast has to find the row's amax itself.
constexpr std::int64_t kMaxSpanLength = std::int64_t{16} * kRunLength;

/// The part of a row that one thread casts.
struct Span {
  std::int64_t batch;
  std::int64_t row;
  std::int64_t begin;
  std::int64_t end;

  /// The same columns of the stack's next row.
  Span below(Shape shape) const {
    return row + 1 < shape.rows ? Span{batch, row + 1, begin, end} : Span{batch + 1, 0, begin, end};
  }
};

class SpanCast {
 public:
  SpanCast(const RowCastJob& job, const RunSource& source, const Kernels& kernels, const Span& span)
      : job_(job),
        form_(job.form),
        source_(source),
        kernels_(kernels),
        span_(span),
        used_end_(
            std::clamp(job.buckets.used_columns(job.x.shape, span.row), span.begin, span.end)) {}

  void run() {
    if (job_.amax_only) return atomic_max(entry(form_.amax), find_amax());
    encode(find_multiplier());
    std::fill(code_at(used_end_), code_at(span_.end), 0);
  }

 private:
  float find_amax() {
    float amax = 0;
    for (std::int64_t column = span_.begin; column < used_end_; column += kRunLength) {
      amax = kernels_.amax(values_, load_run(column), amax);
    }
    return amax;
  }

  /// Returns the multiplier. The span that starts its group also writes the scale and the tag.
  float find_multiplier() {
    if (form_.source == ScaleSource::given) return 1.0F / entry(form_.scales);
    const bool local = form_.source == ScaleSource::local;
    const Scaling scaling = form_.rule(local ? find_amax() : entry(form_.amax));
    if (starts_group()) entry(form_.scales) = scaling.scale;
    if (starts_group() && job_.buckets.tagged) {
      const std::int32_t tag = job_.buckets.tag(job_.x.shape, span_.row);
      std::memcpy(&entry(form_.scales) + 1, &tag, sizeof(tag));
    }
    return scaling.multiplier;
  }

  void encode(float multiplier) {
    const Span next = span_.below(job_.x.shape);
    for (std::int64_t column = span_.begin; column < used_end_; column += kRunLength) {
      const int length = load_run(column);
      if (form_.source == ScaleSource::given) {
        std::transform(values_, values_ + length, values_, infinity_to_nan);
      }
      for (int first = 0; first < length; first += kPieceLength) {
        const int count = std::min(kPieceLength, length - first);
        if (!source_ && next.batch < job_.x.shape.batches) {
          prefetch_row(slice(job_.x, {next.batch, next.row, column + first, 1, count}), 0);
        }
        kernels_.encode(values_ + first, {&multiplier, true}, count, form_.codes.dtype,
                        code_at(column + first));
      }
    }
  }

  /// Loads a run unless it is loaded already, and returns its length. A row of one run is thus read
  /// once, for its amax and its codes.
  int load_run(std::int64_t column) {
    const std::int64_t length = std::min<std::int64_t>(kRunLength, used_end_ - column);
    if (column != loaded_column_) {
      const Region run{span_.batch, span_.row, column, 1, length};
      source_ ? source_(run, values_) : load_row(kernels_, slice(job_.x, run), 0, values_);
      loaded_column_ = column;
    }
    return static_cast<int>(length);
  }

  bool starts_group() const {
    const bool first_row = span_.batch == 0 && span_.row == 0;
    return span_.begin == 0 && (form_.granularity == Granularity::row || first_row);
  }

  float& entry(const ScaleMap& map) const { return *map.at(span_.batch, span_.row, 0); }

  std::uint8_t* code_at(std::int64_t column) const {
    return form_.codes.at<std::uint8_t>(span_.batch, span_.row, 0) + column;
  }

  alignas(kCacheLineBytes) float values_[kRunLength];
  const RowCastJob& job_;
  const CastForm& form_;
  const RunSource& source_;
  const Kernels& kernels_;
  const Span span_;
  const std::int64_t used_end_;
  std::int64_t loaded_column_ = -1;
};

}  // namespace

void cast_rows(const RowCastJob& job, const Machine& machine, const RunSource& source) {
  const Shape shape = job.x.shape;
  // Bands run on from one matrix into the next, since the codec's matrices may be one short row.
  const Grid bands{{1, shape.batches * shape.rows, shape.columns},
                   ceil_div<std::int64_t>(kRunLength, shape.columns),
                   job.form.source == ScaleSource::local ? shape.columns : kMaxSpanLength};
  for_each_region(bands, machine.threads, [&](const Region& band) {
    Span span{band.row / shape.rows, band.row % shape.rows, band.column,
              band.column + band.columns};
    for (std::int64_t i = 0; i < band.rows; ++i, span = span.below(shape)) {
      SpanCast(job, source, machine.kernels, span).run();
    }
  });
}

}  // namespace octavo::cpu
