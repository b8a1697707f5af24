// What Python sees: XLA custom calls, and plain functions for loading. Shapes are set by
// native.py, where an empty buffer stands for an absent operand.
#include "attention.h"
#include "linear.h"
#include "pack.h"
#include "xla/ffi/api/ffi.h"

namespace speculative {
namespace {

namespace ffi = xla::ffi;
using F32 = ffi::Buffer<ffi::F32>;
using S32 = ffi::Buffer<ffi::S32>;
using Pred = ffi::Buffer<ffi::PRED>;
using Any = ffi::AnyBuffer;
using Out = ffi::ResultBuffer<ffi::F32>;
using AnyOut = ffi::Result<Any>;

float* OrNull(const F32& buffer) {
  return buffer.element_count() ? buffer.typed_data() : nullptr;
}

// Panels of 4-bit weights come as unsigned bytes. Every other type is that of one weight.
int BitsOf(const Any& panels) {
  return panels.element_type() == ffi::U8 ? 4 : 8 * ffi::ByteWidth(panels.element_type());
}

// Calls `action` with the cache in these buffers, whose type is float32 or else bfloat16's bits.
template <typename Action>
ffi::Error WithCache(const Any& keys, const Any& values, const Action& action) {
  const auto shape = keys.dimensions();
  const auto call = [&](auto entry) {
    using Entry = decltype(entry);
    action(Cache<Entry>{(Entry*)keys.untyped_data(), (Entry*)values.untyped_data(), shape[0],
                        shape[1], shape[2] * kPanel, shape[3]});
  };
  keys.element_type() == ffi::F32 ? call(float()) : call(Bfloat16());
  return ffi::Error::Success();
}

// `weights` holds the panels and then the bias of each matrix.
ffi::Error CallLinear(F32 x, S32 count, F32 norm_scale, F32 norm_bias, F32 residual,
                      ffi::RemainingArgs weights, ffi::RemainingRets outputs, float epsilon,
                      int32_t activation, bool gated) {
  std::vector<Matrix> matrices;
  for (size_t m = 0; 2 * m < weights.size(); ++m) {
    const auto buffer = weights.get<Any>(2 * m).value();
    const Panels panels = PanelsIn(buffer.untyped_data(), BitsOf(buffer));
    const F32 bias = weights.get<F32>(2 * m + 1).value();
    const F32 out = *outputs.get<F32>(gated ? 0 : m).value();
    matrices.push_back(
        {panels.data, panels.bits, out.dimensions()[2], OrNull(bias), out.typed_data()});
  }
  const auto shape = x.dimensions();
  Linear{x.typed_data(), count.typed_data(), shape[0], shape[1], shape[2],
         {OrNull(norm_scale), OrNull(norm_bias), epsilon}, std::move(matrices),
         Activation(activation), gated, OrNull(residual)}.Run();
  return ffi::Error::Success();
}

// The cache's buffers are aliased to the results.
ffi::Error CallWrite(Any, Any, F32 new_keys, F32 new_values, S32 position, S32 count, AnyOut keys,
                     AnyOut values) {
  return WithCache(*keys, *values, [&](auto cache) {
    cache.Write(new_keys.typed_data(), new_values.typed_data(), new_keys.dimensions()[1],
                position.typed_data(), count.typed_data());
  });
}

ffi::Error CallFill(F32 new_keys, F32 new_values, S32 count, AnyOut keys, AnyOut values) {
  const std::vector<int32_t> start(count.element_count(), 0);
  return WithCache(*keys, *values, [&](auto cache) {
    cache.Write(new_keys.typed_data(), new_values.typed_data(), new_keys.dimensions()[1],
                start.data(), count.typed_data());
  });
}

ffi::Error CallKeep(Any, Any, S32 slots, S32 position, S32 count, AnyOut keys, AnyOut values) {
  return WithCache(*keys, *values, [&](auto cache) {
    cache.Keep(slots.typed_data(), slots.dimensions()[1], position.typed_data(), count.typed_data());
  });
}

ffi::Error CallAttend(F32 queries, Any keys, Any values, S32 position, S32 count, S32 length,
                      F32 bias, Pred mask, S32 positions, Out out, Out log_totals, bool causal,
                      float scale, int32_t before, int32_t after, float soft_cap) {
  const Tree tree{mask.typed_data(), positions.typed_data(), positions.dimensions().back()};
  return WithCache(keys, values, [&](auto cache) {
    using Entry = std::decay_t<decltype(*cache.keys)>;
    Attention<Entry>{cache, queries.typed_data(), out->typed_data(), queries.dimensions()[1],
                     queries.dimensions()[2] / cache.heads,
                     position.typed_data(), count.typed_data(), length.typed_data(), causal,
                     scale, OrNull(bias), bias.dimensions().back() / 2, tree, {before, after},
                     soft_cap, OrNull(*log_totals)}.Run();
  });
}

// x is [batch, width, ..., size]. As in a product, the tokens that are not in use get zeros.
ffi::Error CallNormalize(F32 x, S32 count, F32 scale, F32 bias, F32 residual, Out out, float epsilon) {
  const Norm norm{scale.typed_data(), OrNull(bias), epsilon};
  const int64_t width = x.dimensions()[1], tokens = x.dimensions()[0] * width;
  const int64_t size = x.dimensions().back(), token_size = x.element_count() / tokens;
  const Tiling shares(tokens, 2 * kTileRows);
  pool->Run(shares.tiles, [&](int64_t share) {
    for (int64_t token = shares.First(share); token < shares.First(share + 1); ++token) {
      const int64_t offset = token * token_size;
      float* const to = out->typed_data() + offset;
      if (token % width >= count.typed_data()[token / width]) {
        std::fill_n(to, token_size, 0.0f);
        continue;
      }
      for (int64_t at = 0; at < token_size; at += size) norm.Apply(x.typed_data() + offset + at, size, to + at);
      if (OrNull(residual)) std::transform(to, to + token_size, OrNull(residual) + offset, to, Plus);
    }
  });
  return ffi::Error::Success();
}

// x is [batch, width, heads, size], and the others [batch, width, size / 2].
ffi::Error CallRotate(F32 x, F32 cos, F32 sin, Out out) {
  const int64_t heads = x.dimensions()[2], half = x.dimensions()[3] / 2;
  for (int64_t head = 0; head < int64_t(x.element_count()) / (2 * half); ++head) {
    const float* const from = x.typed_data() + head * 2 * half;
    const float* const c = cos.typed_data() + head / heads * half;
    const float* const s = sin.typed_data() + head / heads * half;
    float* const to = out->typed_data() + head * 2 * half;
    int64_t i = 0;
    for (; i + kLanes <= half; i += kLanes) {
      const Floats first = Load(from + i), second = Load(from + half + i);
      Store(to + i, first * Load(c + i) - second * Load(s + i));
      Store(to + half + i, second * Load(c + i) + first * Load(s + i));
    }
    for (; i < half; ++i) {
      to[i] = from[i] * c[i] - from[half + i] * s[i];
      to[half + i] = from[half + i] * c[i] + from[i] * s[i];
    }
  }
  return ffi::Error::Success();
}

// Leaves its results untouched, so that capacity costs nothing until it is used.
ffi::Error CallAllocate(ffi::RemainingRets) { return ffi::Error::Success(); }

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(speculative_linear, CallLinear,
    ffi::Ffi::Bind().Arg<F32>().Arg<S32>().Arg<F32>().Arg<F32>().Arg<F32>()
        .RemainingArgs().RemainingRets().Attr<float>("epsilon").Attr<int32_t>("activation")
        .Attr<bool>("gated"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(speculative_fill, CallFill,
    ffi::Ffi::Bind().Arg<F32>().Arg<F32>().Arg<S32>().Ret<Any>().Ret<Any>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(speculative_write, CallWrite,
    ffi::Ffi::Bind().Arg<Any>().Arg<Any>().Arg<F32>().Arg<F32>().Arg<S32>().Arg<S32>()
        .Ret<Any>().Ret<Any>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(speculative_keep, CallKeep,
    ffi::Ffi::Bind().Arg<Any>().Arg<Any>().Arg<S32>().Arg<S32>().Arg<S32>().Ret<Any>().Ret<Any>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(speculative_attend, CallAttend,
    ffi::Ffi::Bind().Arg<F32>().Arg<Any>().Arg<Any>().Arg<S32>().Arg<S32>().Arg<S32>().Arg<F32>()
        .Arg<Pred>().Arg<S32>().Ret<F32>().Ret<F32>().Attr<bool>("causal").Attr<float>("scale")
        .Attr<int32_t>("before").Attr<int32_t>("after").Attr<float>("soft_cap"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(speculative_normalize, CallNormalize,
    ffi::Ffi::Bind().Arg<F32>().Arg<S32>().Arg<F32>().Arg<F32>().Arg<F32>().Ret<F32>()
        .Attr<float>("epsilon"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(speculative_rotate, CallRotate,
    ffi::Ffi::Bind().Arg<F32>().Arg<F32>().Arg<F32>().Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(speculative_allocate, CallAllocate, ffi::Ffi::Bind().RemainingRets());

extern "C" {

void speculative_start(int threads) { pool = new Pool(threads); }

int speculative_panel_width() { return kPanel; }

int64_t speculative_panel_bytes(int64_t bits, int64_t depth) { return PanelBytes(bits, depth); }

// From a matrix of float32 or bfloat16. Gives whether all its weights are finite.
bool speculative_pack(const void* from, int64_t from_bits, int64_t depth, int64_t columns,
                      int64_t depth_stride, int64_t column_stride, char* panels, int64_t bits) {
  const auto pack = [&](auto* data) {
    using Entry = std::decay_t<decltype(*data)>;
    return Pack(Strided<Entry>{data, depth, columns, depth_stride, column_stride}, bits, panels);
  };
  if (from_bits == 32) return pack(static_cast<const float*>(from));
  return pack(static_cast<const Bfloat16*>(from));
}

// From panels in another format.
void speculative_repack(const char* from, int64_t from_bits, int64_t depth, int64_t columns,
                        char* panels, int64_t bits) {
  const Panels source = PanelsIn(from, from_bits);
  Pack(Packed{source.data, depth, columns, source.bits}, bits, panels);
}

}  // extern "C"
}  // namespace speculative
