#include "runtime/collectives/gather_objects.hpp"

#include <cxxabi.h>
#include <fmt/format.h>

#include <algorithm>

#include "base/rank_list.hpp"
#include "serialization/describe.hpp"
#include "serialization/object.hpp"
#include "serialization/tensor_access.hpp"

namespace dictcomm::detail {
namespace {

/// Why loading failed: an Errc, the sender and a message. Empty if it did not.
std::string load_all(const std::vector<Dict>& all, const Key& key, const std::function<void(int, ByteView)>& load) {
  int sender = 0;
  const auto fault = [&sender](Errc code, std::string_view why) {
    ByteWriter out;
    out.put(code);
    out.put(sender);
    out.put_text(why);
    return std::string(text_of(out.view()));
  };
  try {
    for (; sender < std::ssize(all); ++sender) {
      const auto& tensor = all[sender].at(key).as<Tensor>();
      load(sender, {data_of(tensor), tensor.byte_size()});
    }
  } catch (const std::bad_alloc&) {
    return fault(Errc::limit_exceeded, "out of memory");
  } catch (const Error& error) {
    return fault(error.code() == Errc::limit_exceeded ? error.code() : Errc::invalid_argument, error.what());
  } catch (const std::exception& error) {
    return fault(Errc::invalid_argument, error.what());
  } catch (const abi::__forced_unwind&) {
    throw;
  } catch (...) {
    return fault(Errc::invalid_argument, "something that is no std::exception");
  }
  return "";
}

/// Loading runs the caller's code too, so the ranks tell each other how it went. An object that none can load is its
/// sender's fault; otherwise the fault lies with those that could not.
void agree_on_loading(Call& call, const std::string& fault) {
  if (std::ranges::all_of(call.group().share(bytes_of(fault.empty() ? "" : "failed")), &ByteView::empty)) return;
  const std::vector<Answer> answers = call.poll(fault);
  const std::vector<int> failed = members(answers);
  ByteReader first(bytes_of(answers.at(0).text));
  const bool is_limit = first.get<Errc>() == Errc::limit_exceeded;
  const int sender = first.get<int>();
  const bool is_senders_fault = !is_limit && std::ssize(answers[0].ranks) == call.group().size();
  call.reject(is_limit ? Errc::limit_exceeded : Errc::invalid_argument,
              fmt::format("on {}, loading the object of rank {} threw: {}", rank_list(answers[0].ranks), sender,
                          first.get_text()),
              is_senders_fault ? std::vector{sender} : failed);
}

}  // namespace

void gather_objects(Call& call, Exchange& exchange, ObjectType type, const std::function<void(ByteWriter&)>& save,
                    const std::function<void(int, ByteView)>& load) {
  // As a tensor under its type's name, a large object travels from where it was serialized.
  const std::string tag = object_tag(type);
  const Key key = tag;
  ByteWriter bytes;
  Dict mine;
  const auto input = [&] {
    save(bytes);
    mine[key] = Tensor::view(bytes.data(), DType::u8, {bytes.size()});
    return std::span(&mine, 1);
  };
  const std::vector<Dict> all = exchange.run(call, input, {});
  if (!std::ranges::all_of(all, [&key](const Dict& dict) { return dict.contains(key); })) {
    const auto answers = call.poll(describe_object_tag(tag));
    call.reject(Errc::schema_mismatch, "the object is " + contrast(answers) + "; pass one type on all ranks",
                dissenters(answers));
  }
  agree_on_loading(call, load_all(all, key, load));
}

}  // namespace dictcomm::detail
