#pragma once

#include "formats/byte_cursor.h"

namespace tpload {

/// The opcodes, under the names that Python's pickletools gives them.
enum class PickleOp : std::uint8_t {
  mark = '(',
  empty_tuple = ')',
  stop = '.',
  pop = '0',
  pop_mark = '1',
  dup = '2',
  binbytes = 'B',
  short_binbytes = 'C',
  binfloat = 'G',
  binint = 'J',
  binint1 = 'K',
  binint2 = 'M',
  none = 'N',
  binpersid = 'Q',
  reduce = 'R',
  binstring = 'T',
  short_binstring = 'U',
  binunicode = 'X',
  empty_list = ']',
  append = 'a',
  build = 'b',
  global = 'c',
  dict = 'd',
  appends = 'e',
  binget = 'h',
  long_binget = 'j',
  list = 'l',
  binput = 'q',
  long_binput = 'r',
  setitem = 's',
  tuple = 't',
  setitems = 'u',
  empty_dict = '}',
  proto = 0x80,
  newobj = 0x81,
  tuple1 = 0x85,
  tuple2 = 0x86,
  tuple3 = 0x87,
  newtrue = 0x88,
  newfalse = 0x89,
  long1 = 0x8a,
  long4 = 0x8b,
  short_binunicode = 0x8c,
  binunicode8 = 0x8d,
  binbytes8 = 0x8e,
  empty_set = 0x8f,
  additems = 0x90,
  frozenset = 0x91,
  newobj_ex = 0x92,
  stack_global = 0x93,
  memoize = 0x94,
  frame = 0x95,
  bytearray8 = 0x96,
};

struct PickleStep {
  PickleOp op;
  std::string_view argument;  ///< Without its length; a global's two lines keep their newlines.
};

/// Takes one step off a pickle of protocol 2 to 5.
PickleStep next_pickle_step(ByteCursor& cursor);

/// Throws if the pickle at the cursor is cut short or past a limit. It builds nothing, so it is
/// quick whatever the pickle holds.
void check_pickle_limits(ByteCursor cursor, int64_t most_values);

Error damaged_pickle(std::string_view cause);
Error oversized_pickle(int64_t limit, std::string_view what);

}  // namespace tpload
