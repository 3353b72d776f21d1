#include "python/native/options.hpp"

#include <algorithm>
#include <cmath>

#include "python/native/session.hpp"
#include "python/native/values.hpp"

namespace dictcomm::python {
namespace {

std::string complaint(std::string_view name, nb::handle given, std::string_view wanted) {
  return std::string(name) + " is " + repr_of(given) + "; it must be " + std::string(wanted);
}

[[noreturn]] void refuse(std::string_view name, nb::handle given, std::string_view wanted) {
  throw Error(Errc::invalid_argument, complaint(name, given, wanted));
}

/// `names` are those of the enumerators, in their order.
template <class Enum>
Enum choice(std::string_view name, nb::handle given, std::initializer_list<std::string_view> names) {
  nb::object spare;
  const auto* found = PyUnicode_Check(given.ptr()) ? std::ranges::find(names, view_of(given, spare)) : names.end();
  if (found != names.end()) return static_cast<Enum>(found - names.begin());
  std::string wanted;
  for (const std::string_view each : names) (wanted += wanted.empty() ? "one of '" : ", '").append(each) += '\'';
  refuse(name, given, wanted);
}

Op op_of(nb::handle op) {
  return choice<Op>("op", op, {"sum", "mean", "min", "max", "product", "any", "all", "bit_and", "bit_or", "bit_xor"});
}

double number(std::string_view name, nb::handle given, std::string_view wanted = "a number") {
  if (is_unsafe_to_read(given)) refuse(name, given, wanted);
  const double value = PyFloat_AsDouble(given.ptr());
  if (value != -1 || PyErr_Occurred() == nullptr) return value;
  nb::python_error error;
  message_of(error);
  refuse(name, given, wanted);
}

template <class T>
bool read_integer(nb::handle given, T& value) {
  return PyIndex_Check(given.ptr()) != 0 && !is_unsafe_to_read(given) && nb::try_cast(given, value);
}

template <class T>
std::optional<T> count(std::string_view name, nb::handle given) {
  T value = 0;
  if (given.is_none()) return std::nullopt;
  if (!read_integer(given, value)) refuse(name, given, "a whole number that is not negative");
  return value;
}

std::string text(std::string_view name, nb::handle given) {
  if (given.is_none()) return {};
  if (!PyUnicode_Check(given.ptr())) refuse(name, given, "a str");
  return string_of(given);
}

Timeout duration(std::string_view name, nb::handle given) {
  constexpr double kLongest = 1e9;
  constexpr std::string_view kWanted = "a positive number of seconds, or a timedelta";
  if (given.is_none()) return std::nullopt;
  const double seconds =
      number(name, nb::hasattr(given, "total_seconds") ? given.attr("total_seconds")() : nb::borrow(given), kWanted);
  if (std::isnan(seconds) || seconds <= 0) refuse(name, given, kWanted);
  return std::chrono::ceil<std::chrono::milliseconds>(std::chrono::duration<double>(std::min(seconds, kLongest)));
}

std::vector<KeyRule> rules_of(nb::handle given) {
  constexpr std::string_view kWanted = "a dict from keys or paths to an op or a dictcomm.Rule";
  if (!PyDict_Check(given.ptr())) refuse("rules", given, kWanted);
  const nb::object rule_type = nb::module_::import_("dictcomm._types").attr("Rule");
  std::vector<KeyRule> rules;
  for (const nb::handle item : nb::borrow<nb::dict>(given).items()) {
    KeyRule& rule = rules.emplace_back(KeyRule{path_of(item[0])});
    const nb::object value = item[1];
    if (PyUnicode_Check(value.ptr())) {
      rule.op = op_of(value);
      continue;
    }
    if (!nb::isinstance(value, rule_type)) refuse("rules", given, kWanted);
    if (const nb::object op = value.attr("op"); !op.is_none()) rule.op = op_of(op);
    if (const nb::object weight = value.attr("weight"); !weight.is_none()) rule.weight = number("weight", weight);
  }
  return rules;
}

template <class Options, class ReadRest>
Options read_options(const CallKeywords& call, ReadRest read_rest) {
  Options options;
  try {
    if (!call.label.is_none()) options.label = text("label", call.label);
    read_rest(options);
    options.timeout = duration("timeout", call.timeout);
    if (!call.refusal.is_none()) options.refusal = text("refusal", call.refusal);
  } catch (const Error& error) {
    options.refusal = error.what();
  }
  return options;
}

/// A Python function that the library may copy, call and destroy without the GIL.
std::shared_ptr<nb::object> function_of(std::string_view name, nb::handle given) {
  if (PyCallable_Check(given.ptr()) == 0) refuse(name, given, "a function");
  return {new nb::object(nb::borrow(given)), [](nb::object* function) {
            const nb::gil_scoped_acquire gil;
            delete function;
          }};
}

std::vector<Bytes> call_gather(nb::handle gather, std::span<const std::byte> mine) {
  const nb::gil_scoped_acquire gil;
  try {
    std::vector<Bytes> parts;
    for (const nb::handle part : nb::list(gather(nb::bytes(mine.data(), mine.size())))) {
      const nb::object bytes = take(PyBytes_FromObject(part.ptr()));
      const auto* first = reinterpret_cast<const std::byte*>(PyBytes_AS_STRING(bytes.ptr()));
      parts.emplace_back(first, first + PyBytes_GET_SIZE(bytes.ptr()));
    }
    return parts;
  } catch (nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) keep_interruption();
    throw std::runtime_error(string_of(nb::repr(error.value())));
  }
}

void call_warn(nb::handle warn, std::string_view warning) {
  const nb::gil_scoped_acquire gil;
  const nb::error_scope unwinding;  // a future may be dropped because of an exception
  try {
    warn(str_of(warning));
  } catch (nb::python_error& error) {
    postpone(error);
  }
}

}  // namespace

Path path_of(nb::handle path) {
  try {
    if (!PyTuple_Check(path.ptr()) && !PyList_Check(path.ptr())) return key_of(path);
    std::vector<Key> keys;
    for (const nb::handle key : path) keys.push_back(key_of(key));
    return Path(std::span<const Key>(keys));
  } catch (const Unfit&) {
    refuse("a path", path, "a str, an int, or a tuple of them");
  }
}

Config config_of(const nb::dict& keywords) {
  const auto given = [&keywords](const char* name) -> nb::object { return keywords[name]; };
  Config config;
  for (const auto& [name, field] :
       {std::pair{"rank", &Config::rank}, {"size", &Config::size}, {"device", &Config::device}})
    config.*field = count<int>(name, given(name));
  for (const auto& [name, field] :
       {std::pair{"rendezvous", &Config::rendezvous}, {"token", &Config::token}, {"trace", &Config::trace}})
    config.*field = text(name, given(name));
  for (const auto& [name, field] : {std::pair{"timeout", &Config::timeout},
                                    {"connect_timeout", &Config::connect_timeout},
                                    {"device_timeout", &Config::device_timeout},
                                    {"warn_after", &Config::warn_after},
                                    {"heartbeat_timeout", &Config::heartbeat_timeout}})
    config.*field = duration(name, given(name));
  for (const auto& [name, field] : {std::pair{"max_depth", &Config::max_depth},
                                    {"max_entries", &Config::max_entries},
                                    {"max_bytes", &Config::max_bytes},
                                    {"pool_bytes", &Config::pool_bytes}})
    config.*field = count<std::uint64_t>(name, given(name));
  if (const nb::object path = given("device_path"); !path.is_none())
    config.device_path = choice<DevicePath>("device_path", path, {"staged", "auto", "direct"});
  if (const nb::object log = given("log"); !log.is_none())
    config.log = choice<LogLevel>("log", log, {"off", "warn", "info", "debug"});
  if (const nb::object gather = given("all_gather_bytes"); !gather.is_none()) {
    config.all_gather_bytes = [function = function_of("all_gather_bytes", gather)](std::span<const std::byte> mine) {
      return call_gather(*function, mine);
    };
  }
  if (const nb::object warn = given("on_warning"); !warn.is_none())
    config.on_warning = [function = function_of("on_warning", warn)](std::string_view text) {
      call_warn(*function, text);
    };
  config.interrupted = run_signal_handlers;
  return config;
}

RecoverOptions recover_options_of(nb::handle min_size, nb::handle timeout) {
  return {count<int>("min_size", min_size).value_or(1), duration("timeout", timeout)};
}

CallOptions options_of(const CallKeywords& call) {
  return read_options<CallOptions>(call, [](CallOptions& /*options*/) {});
}

Sending options_of(const CallKeywords& call, nb::handle place, nb::handle allow_pickle) {
  Conversion conversion{.allow_pickle = allow_pickle.is(Py_True)};
  const auto read_rest = [&](GatherOptions& options) {
    options.place = choice<Place>("place", place, {"as_sent", "host", "device"});
    if (PyBool_Check(allow_pickle.ptr())) return;
    conversion.as_torch = nb::isinstance(allow_pickle, values_function<"AsTorch">());
    if (!conversion.as_torch) refuse("allow_pickle", allow_pickle, "True or False");
    conversion.allow_pickle = allow_pickle.attr("value").is(Py_True);
  };
  return {read_options<GatherOptions>(call, read_rest), conversion};
}

int int_of(std::string_view name, nb::handle given, std::string& refusal) {
  int value = 0;
  if (read_integer(given, value)) return value;
  refusal = complaint(name, given, "an int of 32 bits");
  return 0;
}

ReduceOptions options_of(const CallKeywords& call, const ReduceKeywords& reduce) {
  return read_options<ReduceOptions>(call, [&reduce](ReduceOptions& options) {
    // The policies come first: while they are equal on all ranks, a refusal is not mistaken for another call.
    if (!reduce.missing.is_none())
      options.missing = choice<Missing>("missing", reduce.missing, {"skip", "zero", "error"});
    options.non_finite = choice<NonFinite>("non_finite", reduce.non_finite, {"propagate", "skip", "error"});
    options.op = op_of(reduce.op);
    options.weight = number("weight", reduce.weight);
    if (!reduce.rules.is_none()) options.rules = rules_of(reduce.rules);
    if (!PyBool_Check(reduce.stream_ordered.ptr())) refuse("stream_ordered", reduce.stream_ordered, "True or False");
    options.stream_ordered = reduce.stream_ordered.is(Py_True);
  });
}

}  // namespace dictcomm::python
