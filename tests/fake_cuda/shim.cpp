// Makes a CPU build of PyTorch accept tensors of two CUDA devices, as long as they have no memory.
// It must be loaded before `import torch`, which registers placeholders that cannot be replaced.

#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/native/transformers/sdp_utils_cpp.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace {

using at::SDPBackend;

// Autograd switches devices and orders streams, even for tensors without memory.
struct TwoDevices : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  static inline thread_local c10::DeviceIndex current = 0;

  c10::DeviceIndex deviceCount() const noexcept override { return 2; }
  c10::Device getDevice() const override { return {c10::kCUDA, current}; }
  void setDevice(c10::Device device) const override { current = device.index(); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { current = device.index(); }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {c10::kCUDA, std::exchange(current, device.index())};
  }
  c10::Stream getStream(c10::Device device) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, device);
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};

bool is_hopper = false;

bool widths_are_multiples(const sdp::sdp_params& call, int64_t of) {
  return call.query.sym_size(3) % of == 0 && call.value.sym_size(3) % of == 0;
}

// The rules of a CUDA build for dense tensors. Those that its CPU build has too are called as is.
bool takes(SDPBackend backend, const sdp::sdp_params& call) {
  const auto& flags = at::globalContext();
  if (!sdp::check_tensor_shapes(call, false) ||
      !sdp::check_nonzero_sequence_lengths_dense(call, false) ||
      !sdp::check_last_dim_stride_equals_1_dense<false>(call, false)) {
    return false;
  }
  const auto bytes = call.query.element_size();
  const auto width = call.query.sym_size(3);
  switch (backend) {
    case SDPBackend::cudnn_attention:
      return flags.userEnabledCuDNNSDP() && bytes == 2 && width <= 128 &&
          widths_are_multiples(call, 8) && sdp::check_attn_mask_shape(call, false) &&
          sdp::check_batch_size_and_num_heads_dense<true, false>(call, false);
    case SDPBackend::flash_attention:
      return flags.userEnabledFlashSDP() && bytes == 2 && !call.attn_mask && width <= 256 &&
          width == call.value.sym_size(3) &&
          (!call.is_causal || call.query.sym_size(2) == call.key.sym_size(2)) &&
          sdp::check_batch_size_and_num_heads_dense<true>(call, false);
    default:
      return flags.userEnabledMemEfficientSDP() && bytes <= 4 &&
          widths_are_multiples(call, 16 / bytes) &&
          sdp::check_batch_size_and_num_heads_dense<false>(call, false);
  }
}

// Only the choice is ours. PyTorch's own SDPA then converts, pads and expands the arguments.
int64_t choose_attention(
    const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
    const std::optional<at::Tensor>& mask, double dropout, bool is_causal,
    std::optional<double> scale, bool enable_gqa) {
  const sdp::sdp_params call{query, key, value, mask, dropout, is_causal, enable_gqa};
  std::vector order{SDPBackend::flash_attention, SDPBackend::efficient_attention};
  if (is_hopper) {
    order.insert(order.begin(), SDPBackend::cudnn_attention);
  } else if (!at::globalContext().userEnabledMathSDP()) {
    order.push_back(SDPBackend::cudnn_attention);
  }
  for (const auto backend : order) {
    if (takes(backend, call)) {
      return static_cast<int64_t>(backend);
    }
  }
  TORCH_CHECK(at::globalContext().userEnabledMathSDP(), "No enabled kernel takes this attention.");
  return static_cast<int64_t>(SDPBackend::math);
}

const c10::impl::DeviceGuardImplRegistrar devices(c10::kCUDA, new TwoDevices());
const at::native::RegisterCUDADispatch attention(
    at::native::_fused_sdp_choice_stub, &choose_attention);

}  // namespace

namespace at {

// PyTorch looks this class up by its name.
struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  bool isBuilt() const override { return true; }
  void init() const override {}
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
};
REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

extern "C" void set_generation(int major) { is_hopper = major == 9; }
