# Writes the C++ blocks of Markdown pages into the folder `out`, and prints "NAME NEEDS FORM" for each.
# A block with main() becomes NAME.cpp. The others go into fragments.cpp, each as the body of a function; their
# #include lines and their structs, which may have member templates, go before it.
# The page's next block must be fenced as `output`, and becomes NAME.expected, unless the line before the C++ block is a
# comment that names another test which checks it.

function place(line) { return "#line " line " \"" FILENAME "\"\n" }

function needs_of(code) {
  if (code ~ /nccl/) return "nccl"
  if (code ~ /cuda/) return "cuda"
  return code ~ /MPI_|mpi\.h/ ? "mpi" : "plain"
}

function write_fragment(name, needs,   file) {
  file = out "/fragments.cpp"
  if (needs != "plain") print "#ifdef WITH_" toupper(needs) >file
  printf "%snamespace block_%d {\n%s", includes, ++blocks, types >file
  printf "void body(dc::Communicator& comm) {{\n%s}}\n", statements >file
  printf "const bool added = docs::add(\"%s\", body);\n}\n", name >file
  if (needs != "plain") print "#endif" >file
}

function end_block(   name, form) {
  name = FILENAME
  sub(/.*\//, "", name)
  name = name ":" start
  form = code ~ /int main\(/ ? "program" : "fragment"
  if (form == "program") printf "%s%s", place(start + 1), whole >(out "/" name ".cpp")
  else write_fragment(name, needs_of(code))
  print name, needs_of(code), form
  if (!is_checked_elsewhere) awaits_output = name
  start = 0
}

function refuse_if_awaited() {
  if (awaits_output == "") return
  print awaits_output ": this block is not followed by its output" >"/dev/stderr"
  awaits_output = ""
  failed = 1
}

BEGIN { print "#include \"harness.hpp\"" >(out "/fragments.cpp") }

start && FNR == 1 { exit }

expected != "" {
  if ($0 ~ /^ *``` *$/) expected = ""
  else print >expected
  next
}

!start {
  if (awaits_output != "" && $0 ~ /^ *```output *$/) {
    expected = out "/" awaits_output ".expected"
    awaits_output = ""
  }
  if (FNR == 1 || $0 ~ /^ *```/) refuse_if_awaited()
  if (tolower($0) ~ /^ *``` *(cpp|c\+\+)/) {
    start = FNR
    page = FILENAME
    is_checked_elsewhere = previous ~ /^<!-- checked by tests\/.* -->$/
    whole = code = includes = types = statements = in_type = ""
  }
  previous = $0
  next
}

/^ *``` *$/ { end_block(); next }

{
  whole = whole $0 "\n"
  bare = $0
  sub(/\/\/.*/, "", bare)
  code = code bare "\n"
  if (bare ~ /^(struct|class) .*[{] *$/) in_type = 1
  if (bare ~ /^ *#include/) includes = includes place(FNR) $0 "\n"
  else if (in_type) types = types place(FNR) $0 "\n"
  else statements = statements place(FNR) $0 "\n"
  if (bare ~ /^};/) in_type = 0
}

END {
  if (start) {
    print page ":" start ": this block is never closed" >"/dev/stderr"
    exit 1
  }
  refuse_if_awaited()
  exit failed
}
