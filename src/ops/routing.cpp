#include "ops/routing.h"

namespace octavo {
namespace {

/// Row indices must fit in 32 bits, even after padding.
constexpr std::int64_t kMaxGroupedRows = (std::int64_t{1} << 31) - (1 << 20);

void check_counts(const Checks& check, std::int64_t groups, std::int64_t rows) {
  if (groups < 1 || groups > kMaxGroups) {
    check.fail("there are ", groups, " experts, but there must be from 1 to ", kMaxGroups,
               groups < 1 ? "" : "; split them among several calls");
  }
  if (rows > kMaxGroupedRows) {
    check.fail("the experts have ", rows, " rows, but may have at most ", kMaxGroupedRows,
               "; split them among several calls");
  }
}

void check_offsets(const Checks& check, const Indices& offsets, std::int64_t rows) {
  std::int64_t begin = 0;
  for (std::int64_t group = 0; group < offsets.count; begin = offsets[group++]) {
    if (offsets[group] < begin || offsets[group] > rows) {
      check.fail("offsets[", group, "] is ", offsets[group], ", but must be from ", begin, " to ",
                 rows, ": offsets are where the groups end, so they can't fall or pass the rows");
    }
  }
}

Groups make_tables(Call& call, const Indices& offsets, std::int64_t rows) {
  const std::int64_t tiles = Groups::max_tiles(rows, offsets.count);
  const Groups groups{static_cast<int>(offsets.count), static_cast<int>(tiles),
                      call.take_array<Group>(offsets.count + 1), call.take_array<Group>(tiles)};
  call.run(&Backend::lay_out_groups, GroupJob{offsets, static_cast<int>(rows), groups});
  return groups;
}

}  // namespace

Groups lay_out_groups(Call& call, const Indices& offsets, std::int64_t rows) {
  check_counts(call.check(), offsets.count, rows);
  if (!call.is_on_gpu()) check_offsets(call.check(), offsets, rows);
  return make_tables(call, offsets, rows);
}

LayerRows route(Call& call, const Choices& choices, std::int64_t tokens) {
  const Checks& check = call.check();
  const std::int64_t rows = choices.experts.count;
  check_counts(check, choices.expert_count, rows);
  if (rows != tokens * choices.per_token) {
    check.fail("there are ", rows, " indices, but ", tokens, " tokens with ", choices.per_token,
               " experts each");
  }
  check.float_view("the routing weights", choices.weights, {1, 1, rows});

  const auto experts = static_cast<int>(choices.expert_count);
  const int shares = plan_routing_shares(rows, experts);
  const RoutingJob job{.experts = choices.experts,
                       .weights = choices.weights,
                       .expert_count = experts,
                       .routing = {static_cast<int>(choices.per_token), call.take_array<int>(rows),
                                   call.take_array<int>(rows), call.take_array<int>(rows),
                                   call.take_array<float>(rows)},
                       .offsets = call.take_array<int>(experts),
                       .shares = shares,
                       .share_counts = call.take_array<int>(std::int64_t{shares} * (experts + 1))};
  call.run(&Backend::route, job);
  return {rows, make_tables(call, {.data = job.offsets, .count = experts}, rows), job.routing};
}

void sum_by_token(Call& call, const View& rows, const Routing& routing, const View& out) {
  if (out.shape.elements() > 0) call.run(&Backend::sum_by_token, TokenSumJob{rows, routing, out});
}

}  // namespace octavo
