#include "cuda/host/library.h"

#include <fstream>
#include <iterator>
#include <set>
#include <stdexcept>
#include <utility>

namespace jaxscan::cuda {
namespace {

// NVIDIA promises no binary compatibility between these and any other architecture.
bool is_tegra(int architecture) {
  return architecture == 53 || architecture == 62 || architecture == 72 || architecture == 87 ||
         architecture == 101 || architecture == 110;
}

std::string read_file(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("cannot read " + path + ". Reinstall jaxscan.");
  return {std::istreambuf_iterator<char>(file), {}};
}

Function load_image(const Image& image) {
  const std::string bytes = image.path.empty() ? image.bytes : read_file(image.path);
  Module module;
  Function function;
  check(driver().cuModuleLoadData(&module, bytes.c_str()));
  // Under lazy loading, this is the call that puts the kernel on the GPU.
  check(driver().cuModuleGetFunction(&function, module, image.entry.c_str()));
  return function;
}

}  // namespace

// The rules are those of NVIDIA's "CUDA Compatibility" guide. Machine code runs on later GPUs of
// its generation, under any driver of its compiler's major version or later. PTX runs on any later
// GPU, but a driver refuses PTX from a compiler that is newer than itself.
bool Target::runs_on(int gpu_architecture, int driver_version) const {
  if (architecture > gpu_architecture) return false;
  if (driver_version == 0) driver_version = cuda_version;
  if (is_ptx) return cuda_version <= driver_version;
  const bool is_compatible =
      architecture == gpu_architecture || (architecture / 10 == gpu_architecture / 10 &&
                                           !is_tegra(architecture) && !is_tegra(gpu_architecture));
  return is_compatible && cuda_version / 1000 <= driver_version / 1000;
}

void Library::add(Image image) {
  const std::lock_guard lock(mutex_);
  images_.push_back(std::move(image));
}

const Image* Library::image_for(int architecture, int driver_version,
                                const std::string& instance) const {
  const auto rank = [](const Target& target) {
    return std::pair(!target.is_ptx, target.architecture);
  };
  const std::lock_guard lock(mutex_);
  const Image* best = nullptr;
  for (const Image& image : images_) {
    if (image.instance != instance || !image.target.runs_on(architecture, driver_version)) continue;
    if (!best || rank(image.target) > rank(best->target)) best = &image;
  }
  return best;
}

void Library::load(const ContextScope& context) {
  const u64 id = context.id();
  std::unique_lock lock(mutex_);
  Loaded& loaded = contexts_[id];
  const size_t images = images_.size();
  if (images > 0 && loaded.images_seen == images) return;
  std::set<std::string> missing{""};
  for (size_t i = loaded.images_seen; i < images; ++i) missing.insert(images_[i].instance);
  std::erase_if(missing,
                [&](const std::string& instance) { return loaded.functions.contains(instance); });
  // The mutex is not held while loading. The driver may wait for this GPU, which may be waiting for
  // another, whose thread must be able to look up its own function meanwhile.
  lock.unlock();

  const int architecture = context.architecture();
  std::map<std::string, Function> functions;
  for (const std::string& instance : missing) {
    if (const Image* image = image_for(architecture, driver_version(), instance)) {
      functions[instance] = load_image(*image);
    } else if (instance.empty()) {
      throw std::runtime_error("this kernel has no code for an sm_" + std::to_string(architecture) +
                               " GPU. `jaxscan info` says why, if it cannot be compiled. "
                               "Otherwise, lower the program in "
                               "this process too.");
    }
  }
  lock.lock();
  loaded.functions.merge(functions);
  loaded.images_seen = images;
}

Function Library::function(const ContextScope& context) const {
  if (const Function function = find(context, "")) return function;
  throw std::runtime_error("the kernel was not loaded on this GPU in XLA's initialize stage.");
}

Function Library::find(const ContextScope& context, const std::string& instance) const {
  const u64 id = context.id();
  const std::lock_guard lock(mutex_);
  const auto loaded = contexts_.find(id);
  if (loaded == contexts_.end()) return nullptr;
  const auto found = loaded->second.functions.find(instance);
  return found == loaded->second.functions.end() ? nullptr : found->second;
}

}  // namespace jaxscan::cuda
