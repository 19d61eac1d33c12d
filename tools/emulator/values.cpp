// Gives CUDA's ops their values and their time.
//
// Each op runs its real host code, which allocates what it would and launches kernels
// that do nothing. The same op then runs on the CPU, over the same memory, and its
// results are copied into the real ones.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/from_blob.h>
#include <ATen/record_function.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

#include <ctime>

extern "C" {
double gpu_launches();
double gpu_largest_value();
void gpu_uncount(double seconds);
void gpu_catch_up(void* stream);
void gpu_work(void* stream, double flops, double bytes);
void gpu_touch(void* stream, const void* start, size_t extent, double bytes, bool writes);
}

namespace {
using at::Tensor;
using c10::IValue;
using Stack = torch::jit::Stack;

constexpr double kUnlimited = 1e18;
// Attention's kernels reach a part of a matmul's rate, and its backward has five matmuls.
constexpr double kAttentionSlowdown = 2.2, kBackwardOverForward = 2.5;

// The ops that an op's host code calls get no values, since that op's own follow.
thread_local int depth;

template <class Visit>
void each_tensor(const IValue& value, Visit&& visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (value.isList())
    for (const IValue& item : value.toListRef()) each_tensor(item, visit);
}

double touched(const Tensor& tensor) {
  double bytes = tensor.element_size();
  for (int d = 0; d < tensor.dim(); d++) bytes *= tensor.stride(d) ? tensor.size(d) : 1;
  return bytes;
}

size_t extent(const Tensor& tensor) {
  size_t last = 0;
  for (int d = 0; d < tensor.dim(); d++) last += (tensor.size(d) - 1) * tensor.stride(d);
  return tensor.numel() ? (last + 1) * tensor.element_size() : 0;
}

bool has_values(const Tensor& tensor) {
  return tensor.storage().nbytes() <= gpu_largest_value();
}

// Its pointer is const, so copy-on-write sees only the writes that the real op declares.
Tensor alias(const Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cuda()) return tensor;
  void* start = const_cast<void*>(tensor.const_data_ptr());
  auto options = tensor.options().device(at::kCPU);
  Tensor result = at::from_blob(start, tensor.sizes(), tensor.strides(), options);
  result._set_conj(tensor.is_conj());
  result._set_neg(tensor.is_neg());
  return result;
}

IValue on_cpu(const IValue& value, bool is_written) {
  if (value.isTensor()) {
    Tensor tensor = alias(value.toTensor());
    return is_written && tensor.defined() ? tensor.clone() : tensor;
  }
  if (value.isDevice()) return c10::Device(at::kCPU);
  if (value.isGenerator()) return IValue();
  if (!value.isList()) return value;
  c10::impl::GenericList items(value.toList().elementType());
  for (const IValue& item : value.toListRef()) items.push_back(on_cpu(item, is_written));
  return items;
}

void write(const IValue& to, const IValue& from) {
  if (to.isList() && from.isList())
    for (size_t i = 0; i < to.toListRef().size(); i++)
      write(to.toListRef()[i], from.toListRef()[i]);
  if (!to.isTensor() || !from.isTensor()) return;
  const Tensor &target = to.toTensor(), &source = from.toTensor();
  if (!target.defined() || !source.defined()) return;
  if (target.numel() && target.numel() == source.numel())
    alias(target).copy_(source.reshape(target.sizes()));
}

// What happens under it is not the script's: no mode or profiler sees it, and it takes
// no time.
struct Aside {
  static double now() {
    timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
  }
  c10::impl::ForceDispatchKeyGuard keys{
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset};
  at::DisableRecordFunctionGuard unprofiled;
  double began = now();
  ~Aside() { gpu_uncount(now() - began); }
};

struct Deeper {
  Deeper() { depth++; }
  ~Deeper() { depth--; }
};

c10::DeviceIndex device_among(c10::ArrayRef<IValue> given) {
  c10::DeviceIndex found = -1;
  for (const IValue& each : given) {
    if (found < 0 && each.isDevice()) found = each.toDevice().index();
    each_tensor(each, [&](const Tensor& t) { found = found < 0 ? t.get_device() : found; });
  }
  return found < 0 ? c10::cuda::current_device() : found;
}

class Valued : public c10::OperatorKernel {
 public:
  explicit Valued(const c10::OperatorHandle& op)
      : real_(op.getComputedKernelForDispatchKey(c10::DispatchKey::CUDA)) {
    const std::string& name = op.operator_name().name;
    auto has = [&](const char* word) { return name.find(word) != name.npos; };
    draws_ = op.hasTag(at::Tag::nondeterministic_seeded);
    is_equal_ = name == "aten::equal";
    shape_is_data_ = op.hasTag(at::Tag::dynamic_output_shape) && name != "aten::index";
    shape_is_data_ |= is_equal_ || name == "bitsandbytes::int8_vectorwise_quant";
    is_matmul_ = has("mm") && !has("gamma");
    is_attention_ = has("_attention");
    is_backward_ = has("backward");
    is_copy_ = name == "aten::copy_";
    is_blank_ = name.starts_with("aten::empty");
    is_sparse_read_ = has("index") || has("gather") || has("nll_loss_f");
    for (const c10::Argument& each : op.schema().arguments()) {
      // Batch norms do not declare that they write their statistics.
      bool is_declared = each.alias_info() && each.alias_info()->isWrite();
      is_written_.push_back(is_declared || each.name().starts_with("running_"));
      writes_ |= is_written_.back();
    }
  }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    if (depth && !shape_is_data_) return real_.callBoxed(op, keys, stack);
    if (is_blank_) return allocate(op, keys, stack);
    Call call{op, Stack(stack->end() - is_written_.size(), stack->end())};
    // The runtime moves these bytes itself, and may do so late.
    if (is_copy_ && call.given[0].toTensor().device() != call.given[1].toTensor().device())
      return real_.callBoxed(op, keys, stack);
    Deeper deeper;
    prepare(call);
    if (shape_is_data_) return run_on_the_cpu_alone(call, stack);

    // The real code may clear or copy what it writes to.
    if (writes_ && call.has_values) compute(call);
    const double launches = gpu_launches(), read = call.bytes;
    real_.callBoxed(op, keys, stack);
    auto returned = torch::jit::last(*stack, op.schema().returns().size());
    if (!writes_)
      for (const IValue& each : returned) count(call, each);
    if (gpu_launches() > launches)
      charge(call, returned, is_sparse_read_ && !writes_ ? 2 * (call.bytes - read) : call.bytes);
    if (!writes_ && call.has_values) compute(call);
    deliver(call, returned);
  }

 private:
  struct Call {
    const c10::OperatorHandle& op;
    Stack given, on_cpu, results;
    c10::DeviceIndex device;
    void* stream;
    std::optional<c10::cuda::CUDAGuard> guard;  // each device's default stream has the same handle
    at::Generator generator;  // as it was before the op
    double bytes = 0;
    bool has_values = true;
  };

  void prepare(Call& call) const {
    call.device = device_among(call.given);
    if (call.device >= 0) call.guard.emplace(call.device);
    call.stream = c10::cuda::getCurrentCUDAStream(call.device).stream();
    gpu_catch_up(call.stream);
    if (draws_) call.generator = at::cuda::detail::getDefaultCUDAGenerator(call.device);
    for (size_t i = 0; i < call.given.size(); i++) {
      const IValue& each = call.given[i];
      count(call, each);
      if (is_written_[i]) count(call, each);
      if (each.isGenerator() && each.toGenerator().device().is_cuda())
        call.generator = each.toGenerator();
    }
    if (draws_) {
      Aside aside;
      call.generator = call.generator.clone();
    }
  }

  void count(Call& call, const IValue& value) const {
    each_tensor(value, [&](const Tensor& t) {
      call.bytes += touched(t);
      call.has_values &= is_copy_ ? t.nbytes() <= gpu_largest_value() : has_values(t);
    });
  }

  // Where kernels may have no values, their results are then the same in each run.
  void allocate(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    real_.callBoxed(op, keys, stack);
    const Tensor& made = stack->back().toTensor();
    if (gpu_largest_value() >= kUnlimited || !has_values(made) || !made.numel()) return;
    c10::cuda::CUDAGuard guard(made.device());
    gpu_catch_up(c10::cuda::getCurrentCUDAStream(made.get_device()).stream());
    memset(made.storage().mutable_data(), 0, made.storage().nbytes());
  }

  // A draw depends on the CUDA generator's seed and offset alone, as on a GPU.
  void compute(Call& call) const {
    Aside aside;
    for (size_t i = 0; i < call.given.size(); i++)
      call.on_cpu.push_back(on_cpu(call.given[i], is_written_[i]));
    call.results = call.on_cpu;
    at::Generator cpu = at::detail::getDefaultCPUGenerator();
    Tensor state = draws_ ? cpu.get_state() : Tensor();
    if (draws_)
      cpu.set_current_seed(call.generator.current_seed() * 1000003 + call.generator.get_offset());
    call.op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &call.results);
    if (draws_) cpu.set_state(state);
  }

  // The real host code would read a count that no kernel wrote.
  void run_on_the_cpu_alone(Call& call, Stack* stack) const {
    c10::cuda::getCurrentCUDAStream(call.device).synchronize();
    torch::jit::drop(*stack, call.given.size());
    if (is_equal_ && !call.has_values) return stack->push_back(true);
    compute(call);
    for (const IValue& result : call.results) {
      stack->push_back(result);
      if (!result.isTensor()) continue;
      const Tensor& made = result.toTensor();
      stack->back() = at::empty_like(made, made.options().device(at::kCUDA, call.device));
      Aside aside;
      write(stack->back(), result);
    }
  }

  // A matmul's time comes from its call of cuBLAS.
  void charge(const Call& call, c10::ArrayRef<IValue> returned, double moved) const {
    if (!is_matmul_) gpu_work(call.stream, is_attention_ ? attention_flops(call) : 0, moved);
    auto touch = [&](const IValue& value, bool writes) {
      each_tensor(value, [&](const Tensor& t) {
        double bytes = std::min(touched(t), moved);
        if (t.is_cuda()) gpu_touch(call.stream, t.const_data_ptr(), extent(t), bytes, writes);
      });
    };
    for (size_t i = 0; i < call.given.size(); i++) touch(call.given[i], is_written_[i]);
    if (!writes_)
      for (const IValue& each : returned) touch(each, true);
  }

  double attention_flops(const Call& call) const {
    auto place = [&](const char* name) { return call.op.schema().argumentIndexWithName(name); };
    const Tensor& query = call.given[*place("query")].toTensor();
    const Tensor& key = call.given[*place("key")].toTensor();
    bool is_causal = place("is_causal") && call.given[*place("is_causal")].toBool();
    double flops = 4.0 * query.numel() * key.size(-2) * (is_causal ? 0.5 : 1);
    return kAttentionSlowdown * flops * (is_backward_ ? kBackwardOverForward : 1);
  }

  // What is made from a tensor with no values is zero.
  void deliver(const Call& call, c10::ArrayRef<IValue> returned) const {
    Aside aside;
    if (!call.has_values) {
      for (const IValue& each : returned)
        each_tensor(each, [](const Tensor& t) { if (has_values(t)) alias(t).zero_(); });
      return;
    }
    for (size_t i = 0; i < call.given.size(); i++)
      if (is_written_[i]) write(call.given[i], call.on_cpu[i]);
    for (size_t i = 0; i < returned.size(); i++)
      if (!call.op.schema().returns()[i].alias_info()) write(returned[i], call.results[i]);
  }

  c10::SafeKernelFunction real_;
  std::vector<bool> is_written_;
  bool writes_ = false, draws_, shape_is_data_, is_equal_, is_matmul_, is_attention_;
  bool is_backward_, is_sparse_read_, is_copy_, is_blank_;
};
}  // namespace

extern "C" void gpu_give_values(const char* name, const char* overload) {
  auto& dispatcher = c10::Dispatcher::singleton();
  auto op = dispatcher.findSchemaOrThrow(name, overload);
  auto kernel = c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<Valued>(op));
  new c10::RegistrationHandleRAII(dispatcher.registerImpl(
      op.operator_name(), c10::DispatchKey::CUDA, std::move(kernel), std::nullopt, nullptr,
      "emulated"));
}
