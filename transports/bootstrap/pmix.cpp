// libpmix is loaded when first needed, not linked. A linked copy would be loaded into every program, where it could
// take the place of the one that the program's MPI was built for. For the same reason no macro of pmix.h that calls
// into the library is used here.
#include "transports/bootstrap/pmix.hpp"

#include <dlfcn.h>
#include <fmt/format.h>
#include <pmix.h>
#include <unistd.h>

#include <cstdlib>
#include <map>
#include <memory>
#include <stdexcept>

#include "base/variables.hpp"

namespace dictcomm::detail::pmix {
namespace {

constexpr const char* kSoname = "libpmix.so.2";
constexpr pmix_key_t kKey = "dictcomm.invitation";

// The loader keeps one library for each soname, so an MPI that is loaded later shares whichever is chosen here: hence
// the launcher's before ours. It is never unloaded, as it leaves callbacks in libevent.
void* load_library() {
  if (void* loaded = dlopen(kSoname, RTLD_NOW | RTLD_NOLOAD)) return loaded;
  for (const std::string& folder : {variable("OMPI_LIBDIR_LOC"), std::string(DICTCOMM_PMIX_LIBRARY_DIR)}) {
    if (folder.empty()) continue;
    if (void* library = dlopen(fmt::format("{}/{}", folder, kSoname).c_str(), RTLD_NOW)) return library;
  }
  if (void* library = dlopen(kSoname, RTLD_NOW)) return library;
  throw std::runtime_error(dlerror());
}

// By its launcher or its run-time library, ORTE, which version 5 dropped.
bool may_use_open_mpi_4() {
  return !variable("OMPI_MCA_orte_local_daemon_uri").empty() || dlsym(RTLD_DEFAULT, "orte_init") != nullptr;
}

class Library {
 public:
  template <class Function>
  Function* find(const char* name) const {
    if (void* function = dlsym(handle_, name)) return reinterpret_cast<Function*>(function);
    throw std::runtime_error(fmt::format("{} has no {}", kSoname, name));
  }

  template <class Function, class... Arguments>
  void call(const char* name, Arguments... arguments) const {
    const pmix_status_t status = find<Function>(name)(arguments...);
    if (status == PMIX_SUCCESS) return;
    const char* reason = find<decltype(PMIx_Error_string)>("PMIx_Error_string")(status);
    throw std::runtime_error(fmt::format("{} gave {}", name, reason));
  }

 private:
  void* handle_ = load_library();
};

std::map<std::string, std::string> pmix_variables() {
  std::map<std::string, std::string> variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const std::size_t equals = text.find('=');
    if (text.starts_with("PMIX_")) variables.emplace(text.substr(0, equals), text.substr(equals + 1));
  }
  return variables;
}

// PMIx_Init passes settings to its own parts through the environment, and leaves them there.
struct VariablesRestored {
  VariablesRestored() = default;
  VariablesRestored(const VariablesRestored&) = delete;
  VariablesRestored& operator=(const VariablesRestored&) = delete;
  ~VariablesRestored() {
    const auto after = pmix_variables();
    if (after == before) return;
    for (const auto& [name, value] : after) {
      if (!before.contains(name)) unsetenv(name.c_str());
    }
    for (const auto& [name, value] : before) setenv(name.c_str(), value.c_str(), 1);
  }

  std::map<std::string, std::string> before = pmix_variables();
};

// PMIx counts its users, so this nests inside a running MPI.
class Client {
 public:
  Client() {
    const VariablesRestored restored;
    library_.call<decltype(PMIx_Init)>("PMIx_Init", &self_, nullptr, 0U);
  }
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;
  ~Client() {
    if (getpid() == owner_) finalize_(nullptr, 0);  // a forked child has no connection of its own
  }

  bool is_only_user() const { return is_only_user_; }
  pmix_rank_t rank() const { return self_.rank; }

  void put(std::string text) const {
    pmix_value_t value{};
    value.type = PMIX_STRING;
    value.data.string = text.data();
    library_.call<decltype(PMIx_Put)>("PMIx_Put", pmix_scope_t{PMIX_GLOBAL}, kKey, &value);
  }

  // Without collecting, a host that has already fetched rank 0's data for MPI would not see the new key.
  void fence() const {
    pmix_info_t collect{};
    std::string_view(PMIX_COLLECT_DATA).copy(collect.key, PMIX_MAX_KEYLEN);
    collect.value.type = PMIX_BOOL;
    collect.value.data.flag = true;
    const pmix_proc_t everyone = process(PMIX_RANK_WILDCARD);
    library_.call<decltype(PMIx_Commit)>("PMIx_Commit");
    library_.call<decltype(PMIx_Fence)>("PMIx_Fence", &everyone, 1U, &collect, 1U);
  }

  std::string get(pmix_rank_t from) const {
    const pmix_proc_t source = process(from);
    pmix_value_t* value = nullptr;
    library_.call<decltype(PMIx_Get)>("PMIx_Get", &source, kKey, nullptr, 0U, &value);
    const std::unique_ptr<void, decltype(&std::free)> owner(value, std::free);
    if (value == nullptr || value->type != PMIX_STRING || value->data.string == nullptr) {
      throw std::runtime_error("PMIx_Get gave no text");
    }
    const std::unique_ptr<char, decltype(&std::free)> text(value->data.string, std::free);
    return text.get();
  }

 private:
  pmix_proc_t process(pmix_rank_t rank) const {
    pmix_proc_t other = self_;
    other.rank = rank;
    return other;
  }

  Library library_;
  decltype(PMIx_Finalize)* finalize_ = library_.find<decltype(PMIx_Finalize)>("PMIx_Finalize");
  bool is_only_user_ = library_.find<decltype(PMIx_Initialized)>("PMIx_Initialized")() == 0;
  pmix_proc_t self_{};
  pid_t owner_ = getpid();
};

}  // namespace

bool is_built() { return true; }

std::string broadcast(int rank, const std::string& text) {
  auto client = std::make_unique<const Client>();
  if (client->rank() != static_cast<pmix_rank_t>(rank)) {
    throw std::runtime_error(fmt::format("the launcher knows this process as rank {}", client->rank()));
  }
  if (rank == 0) client->put(text);
  client->fence();
  std::string received = rank == 0 ? text : client->get(0);
  // Open MPI 4's MPI_Init fails in a process that has finalized PMIx before, so there the client stays until exit.
  if (client->is_only_user() && may_use_open_mpi_4()) {
    static const std::unique_ptr<const Client> kept = std::move(client);
  }
  return received;
}

}  // namespace dictcomm::detail::pmix
