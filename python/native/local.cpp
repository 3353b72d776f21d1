#include "python/native/local.hpp"

#include <dictcomm/concat.hpp>

#include "python/native/allocator.hpp"
#include "python/native/kept_dicts.hpp"
#include "python/native/options.hpp"
#include "python/native/session.hpp"
#include "python/native/streams.hpp"

namespace dictcomm::python {
namespace {

using nb::literals::operator""_a;

nb::object concat_parts(nb::handle parts, nb::handle unique_by, bool interleave, nb::handle limit) {
  if (!PyList_Check(parts.ptr()) && !PyTuple_Check(parts.ptr()))
    throw Error(Errc::invalid_argument, "concat: parts must be a list, such as all_gather returns");
  ConcatOptions options{.interleave = interleave};
  if (!unique_by.is_none()) options.unique_by = or_error("concat: unique_by", [&] { return key_of(unique_by); });
  if (!limit.is_none() && (PyIndex_Check(limit.ptr()) == 0 || !nb::try_cast(limit, options.limit.emplace())))
    throw Error(Errc::invalid_argument, "concat: limit must be a whole number that is not negative");
  const nb::list aside;
  const Conversion conversion{Purpose::join, false, aside};
  Packed packed;
  std::vector<Dict> dicts;
  for (const nb::handle part : nb::list(parts)) {
    if (!part.is_none())
      or_error("concat: parts[" + std::to_string(dicts.size()) + ']', [&] { pack(part, conversion, packed); });
    dicts.push_back(std::exchange(packed.dict, {}));
  }
  options.stream = packed.loan.stream();
  options.allocator = torch_allocator(options.stream);
  Dict result;
  without_gil([&] { result = concat(dicts, options); });
  return or_error("concat: the result", [&] { return unpack(result, conversion); });
}

nb::bytes encode_value(nb::handle value, bool allow_pickle) {
  Streams streams;
  or_error("encode: value", [&] { streams.add(value, {Purpose::send, allow_pickle}); });
  Bytes frame;
  without_gil([&] { frame = detail::packed::encode(streams.dicts[0]); });
  return nb::bytes(frame.data(), frame.size());
}

nb::object decode_frame(nb::handle frame, bool allow_pickle) {
  const auto bytes = nb::steal<nb::bytes>(take(PyBytes_FromObject(frame.ptr())).release());
  const std::span view(static_cast<const std::byte*>(bytes.data()), bytes.size());
  Dict dict;
  without_gil([&] { dict = detail::packed::decode(view); });
  return or_error("decode: the value", [&] { return unpack(dict, {Purpose::send, allow_pickle}); });
}

}  // namespace

void bind_local_functions(nb::module_& module) {
  module.def("concat", concat_parts, "parts"_a, nb::kw_only(), "unique_by"_a = nb::none(), "interleave"_a = false,
             "limit"_a = nb::none(), "Joins gathered values key by key: tensors by rows, and lists end to end.");
  module.def("encode", encode_value, "value"_a.none(), nb::kw_only(), "allow_pickle"_a = false,
             "One checksummed frame that holds the value.");
  module.def("decode", decode_frame, "frame"_a, nb::kw_only(), "allow_pickle"_a = false,
             "The value in a frame, with host tensors.");
  module.def(
      "release_memory",
      [] {
        drop_kept_memory();
        without_gil(release_memory);
      },
      "Gives back the freed buffers that this process keeps, on the host and on devices.");
  module.def("keys_made", keys_made, "How many keys packing has had to make. A known layout needs none.");
}

}  // namespace dictcomm::python
