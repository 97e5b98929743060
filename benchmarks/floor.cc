// The floor: a threaded loop that reads every operand once and writes every result once, with the
// kernels' thread pool and page treatment, and no dependence between elements.
#include <algorithm>
#include <cstdint>
#include <vector>

#include "cpu/driver/pages.h"
#include "ffi/pool.h"

namespace {

namespace xf = xla::ffi;
using jaxscan::i64;
#if defined(__AVX512F__)
using Words = std::uint32_t __attribute__((vector_size(64), aligned(4)));
#else
using Words = std::uint32_t __attribute__((vector_size(32), aligned(4)));
#endif
volatile std::uint32_t sink;  // Keeps the reads where there is no result.

// All the arrays have one size, a multiple of 64 bytes. A result of another size is ignored.
xf::Error move_bytes(xf::ThreadPool threads, xf::RemainingArgs operands,
                     xf::RemainingRets results) {
  std::vector<const Words*> from;
  std::vector<Words*> to;
  const i64 bytes = operands.get<xf::AnyBuffer>(0)->size_bytes();
  for (size_t i = 0; i < operands.size(); ++i) {
    from.push_back(static_cast<Words*>(operands.get<xf::AnyBuffer>(i)->untyped_data()));
  }
  for (size_t i = 0; i < results.size(); ++i) {
    if (i64((*results.get<xf::AnyBuffer>(i))->size_bytes()) != bytes) continue;
    to.push_back(static_cast<Words*>((*results.get<xf::AnyBuffer>(i))->untyped_data()));
    if (bytes >= jaxscan::cpu::kLargeArray) jaxscan::cpu::Pages(to.back(), bytes);
  }

  const jaxscan::cpu::Pool pool = jaxscan::ffi::wrap_pool(threads);
  const i64 size = bytes / sizeof(Words);
  const i64 task = jaxscan::ceil_div<i64>(size, 4 * pool.threads);
  std::atomic<i64> next = 0;
  jaxscan::cpu::run_workers(pool, pool.threads, [&](int) {
    Words seen{};
    for (i64 begin; (begin = next.fetch_add(task)) < size;) {
      for (i64 i = begin, end = std::min(begin + task, size); i < end; ++i) {
        Words sum{};
        for (const Words* operand : from) {
          __builtin_prefetch(operand + i + 4096 / sizeof(Words));
          sum += operand[i];
        }
        for (Words* result : to) result[i] = sum;
        seen |= sum;
      }
    }
    for (size_t lane = 0; lane < sizeof(Words) / 4; ++lane) sink = seen[lane];
  });
  return xf::Error::Success();
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jaxscan_floor, move_bytes,
    xf::Ffi::Bind().Ctx<xf::ThreadPool>().RemainingArgs().RemainingRets());
