// Hosts made of namespaces, joined by a switch that has a namespace of its own. Nothing here touches the interfaces or
// mounts of the real machine, and all of it vanishes with the processes that hold it.
#pragma once
#include <fmt/format.h>
#include <gtest/gtest.h>
#include <sched.h>
#include <sys/mount.h>

#include <cstring>
#include <deque>
#include <system_error>

#include "tests/bootstrap/child.hpp"

namespace dictcomm::test_process {

using Body = std::function<std::string()>;

inline void must(int result, const char* what) {
  if (result != 0) throw std::system_error(errno, std::generic_category(), what);
}

class Host {
 public:
  explicit Host(const std::string& name)
      : holder_([name]() -> std::string {
          isolate(name);
          std::puts("ready");
          std::fflush(stdout);
          for (;;) pause();
        }) {
    holder_.await("ready");
    shell("ip link set lo up");
  }

  /// Why this user can make no hosts, or nothing.
  static std::string obstacle() {
    return Child([] { return isolate("probe"), std::string(); }).output();
  }

  pid_t pid() const { return holder_.pid(); }

  /// For a Child: runs `body` on this host.
  Body runs(const Body& body) const {
    return [body, pid = pid()] {
      for (const char* kind : {"net", "ipc", "uts", "mnt"}) {
        const detail::FileDescriptor space(open(fmt::format("/proc/{}/ns/{}", pid, kind).c_str(), O_RDONLY));
        must(setns(space.get(), 0), "setns");
      }
      for (const char* name : {"UCX_NET_DEVICES", "UCX_TLS"}) unsetenv(name);
      return body();
    };
  }

  std::string shell(const std::string& script) const {
    Child child(runs(program({"sh", "-ec", "PATH=$PATH:/usr/sbin:/sbin\n" + script})));
    if (const std::string& output = child.output(); child.exit_code() == 0) return output;
    throw std::runtime_error(script + " failed: " + child.output());
  }

  void set_names(const std::string& lines) const {
    shell("printf '127.0.0.1 localhost\n" + lines + "' >/dev/shm/hosts; mount --bind /dev/shm/hosts /etc/hosts");
  }

 private:
  static void isolate(const std::string& name) {
    must(unshare(CLONE_NEWNET | CLONE_NEWIPC | CLONE_NEWUTS | CLONE_NEWNS), "unshare");
    must(mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr), "making mounts private");
    must(mount("sysfs", "/sys", "sysfs", 0, nullptr), "mounting /sys");  // where UCX looks for interfaces
    must(mount("tmpfs", "/dev/shm", "tmpfs", 0, "size=64m"), "mounting /dev/shm");
    must(sethostname(name.data(), name.size()), "sethostname");
  }

  Child holder_;
};

/// "host0" is 10.77.0.10 and fd77::10, and so on. The switch is a host too, "head".
struct Network {
  static constexpr int kHosts = 4;

  Network() {
    std::string names = "10.77.0.1 head\n";
    for (int i = 0; i < kHosts; ++i) names += fmt::format("10.77.0.1{0} host{0}\n", i);
    head.set_names(names);
    head.shell("ip link add switch type bridge; ip address add 10.77.0.1/24 dev switch; ip link set switch up");
    for (int i = 0; i < kHosts; ++i) {
      const Host& host = hosts.emplace_back(fmt::format("host{}", i));
      host.set_names(names);
      head.shell(
          fmt::format("ip link add port{0} type veth peer name eth0 netns {1}; ip link set port{0} master switch up", i,
                      host.pid()));
      host.shell(fmt::format(
          "ip address add 10.77.0.1{0}/24 dev eth0; ip address add fd77::1{0}/64 dev eth0 nodad; ip link set eth0 up",
          i));
    }
    for (const Host& host : hosts) host.shell(until_running("eth0"));
  }

  /// The kernel takes up to a second to report a new link as running.
  static std::string until_running(const std::string& interface) {
    return fmt::format(
        "for i in $(seq 500); do grep -qx up /sys/class/net/{}/operstate && exit; sleep 0.02; done; exit 1", interface);
  }

  Host head{"head"};
  std::deque<Host> hosts;
};

/// Skips for a user who can make none.
class Namespaces : public ::testing::Test {
 protected:
  void SetUp() override {
    const std::string obstacle = Host::obstacle();
    if (obstacle.find("not permitted") != std::string::npos || obstacle.find("denied") != std::string::npos) {
      GTEST_SKIP() << "this user cannot make namespaces (" << obstacle << ")";
    }
    ASSERT_EQ(obstacle, "");
  }
};

}  // namespace dictcomm::test_process
