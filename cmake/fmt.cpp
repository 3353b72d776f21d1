// The out-of-line part of {fmt}, compiled once from its headers. Header-only mode costs seconds on every file, and a
// prebuilt libfmt may need a newer libstdc++ than the one that the user's program has loaded.
#include <fmt/format-inl.h>

FMT_BEGIN_NAMESPACE
namespace detail {

template dragonbox::decimal_fp<float> dragonbox::to_decimal(float) noexcept;
template dragonbox::decimal_fp<double> dragonbox::to_decimal(double) noexcept;
template thousands_sep_result<char> thousands_sep_impl<char>(locale_ref);
template char decimal_point_impl<char>(locale_ref);

}  // namespace detail
FMT_END_NAMESPACE

#if FMT_VERSION >= 120000
template std::locale fmt::locale_ref::get<std::locale>() const;
#else
template std::locale fmt::detail::locale_ref::get<std::locale>() const;
#endif
