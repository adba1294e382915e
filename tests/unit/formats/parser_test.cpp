#include <gmock/gmock.h>

#include "../scratch_folder.h"
#include "core/json.h"
#include "formats/dcp/dcp.h"
#include "formats/hugging_face/weight_index.h"
#include "formats/open_catalog.h"
#include "formats/series.h"
#include "formats/torch/pickle.h"
#include "model/expression.h"

// Files that no real writer makes. test_file_limits.py has those that are too
// large.

namespace tpload {
namespace {

using namespace std::string_literals;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Pair;

/// Empty if it throws none.
std::string error_of(const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

std::string error_of_file(const std::string& bytes) {
  const ScratchFolder folder;
  LocalStorage storage;
  return error_of([&] { open_catalog(storage, folder.write("weights", bytes)); });
}

std::string error_of_pickle(const std::string& bytes, int64_t most_values = 100) {
  ByteCursor cursor(bytes, "pickle");
  return error_of([&] { const Pickle pickle(cursor, most_values); });
}

std::string times(int count, const std::string& text) { return join(std::vector(count, text), ""); }

// Pieces of pickles.
std::string py_text(const std::string& text) { return 'X' + field_of(text.size(), 4) + text; }
std::string py_int(int64_t number) { return "\x8a\x08" + field_of(number, 8); }

std::string py_tuple(const Dims& numbers) {
  std::string tuple = "(";
  for (const int64_t number : numbers) tuple += py_int(number);
  return tuple + 't';
}

std::string py_dict(const std::vector<std::pair<std::string, std::string>>& members) {
  std::string dict = "(";
  for (const auto& [key, value] : members) dict += py_text(key) + value;
  return dict + 'd';
}

/// A view of the storage "0", which holds 16 bytes.
std::string py_tensor(int64_t offset, const Dims& shape, const Dims& strides) {
  return "ctorch._utils\n_rebuild_tensor_v2\n((" + py_text("storage") + "ctorch\nByteStorage\n" +
         py_text("0") + py_text("cpu") + py_int(16) + "tQ" + py_int(offset) + py_tuple(shape) +
         py_tuple(strides) + "tR";
}

struct ZipMember {
  std::string name;
  std::string bytes;
  std::size_t claimed_extra = 0;
};

std::string zip_of(const std::vector<ZipMember>& members) {
  std::string zip;
  std::string directory;
  for (const auto& [name, bytes, claimed_extra] : members) {
    const std::string size = field_of(bytes.size() + claimed_extra, 4);
    const std::string sizes = cat(size, size, field_of(name.size(), 4));
    directory += cat("PK\x01\x02", std::string(16, '\0'), sizes, std::string(10, '\0'),
                     field_of(zip.size(), 4), name);
    zip += cat("PK\x03\x04", std::string(14, '\0'), sizes, name, bytes);
  }
  return cat(zip, directory, "PK\x05\x06", std::string(8, '\0'), field_of(directory.size(), 4),
             field_of(zip.size(), 4), "\0\0"s);
}

std::string error_of_saved(const std::string& object,
                           const ZipMember& storage = {"a/data/0", std::string(16, 'x')}) {
  return error_of_file(zip_of({storage, {"a/data.pkl", object + '.'}}));
}

TEST(Json, LimitsNestingAndValues) {
  EXPECT_EQ(error_of([] { parse_json(times(64, "[") + times(64, "]")); }), "");
  EXPECT_THAT(error_of([] { parse_json(times(65, "[") + times(65, "]")); }),
              HasSubstr("64 nested"));
  EXPECT_THAT(error_of([] { parse_json('[' + std::string(1'000'000, ',')); }),
              HasSubstr("1000000 values"));
  EXPECT_EQ(parse_json(R"(["\"[NaN\\", NaN, -Infinity, -1])").dump(),
            R"(["\"[NaN\\",null,null,-1])");
}

TEST(Json, ReadsUtf16InEitherByteOrder) {
  const auto bytes_of = [](std::u16string_view text, bool big_endian = false) {
    std::string bytes;
    for (const char16_t unit : text)
      bytes += field_of(big_endian ? __builtin_bswap16(unit) : unit, 2);
    return bytes;
  };
  for (const bool big_endian : {true, false, true}) {
    const std::string bytes = bytes_of(u"\uFEFF[\"é中😀\", NaN]\r\n", big_endian);
    EXPECT_EQ(parse_json(bytes).dump(), R"(["é中😀",null])");
    EXPECT_EQ(parse_json(bytes + '\n'), parse_json(bytes));
  }
  const std::string half_a_pair = bytes_of(u"\uFEFF\"\xd83d\"");
  EXPECT_THAT(error_of([&] { parse_json(half_a_pair); }), HasSubstr("bad UTF-16 at byte 4"));
}

TEST(Json, OrderedKeepsOrderAndRefusesRepeats) {
  const std::string text = R"({"b":[1,{"b":-2.5,"a":[]}],"a":{"z":null,"y":true},"c":"x"})";
  EXPECT_EQ(parse_ordered_json(text).dump(), text);
  EXPECT_THAT(error_of([] { parse_ordered_json(R"({"a":{"b":1},"a":2})"); }), HasSubstr("twice"));
  EXPECT_THAT(error_of([] { parse_ordered_json("[\nNaN]"); }), HasSubstr("line 2"));
}

TEST(Json, OutputCannotDriveATerminal) {
  const Json name = "é\x1b\x7f\xc2\x9b\xe2\x80\xa8";
  EXPECT_EQ(dump_json(name), R"("é\u001b\u007f\u009b\u2028")");
  EXPECT_EQ(parse_ordered_json(dump_json(name)), name);
}

TEST(Expressions, BytesThatAreNoTextGetAnError) {
  EXPECT_THAT(error_of([] { evaluate("1 + '\xe6l'", {}); }), HasSubstr("expected a number"));
}

TEST(Patterns, MatchWholeNamesAndShortNumbers) {
  for (const char* name : {"-of-5.bin", "-of-000000005.model.pth", "-of-5.\xff[", "-of-5."})
    EXPECT_TRUE(matches_pattern("-of-#.*", name)) << name;
  for (const char* name : {"-of-.bin", "-of-0000000005.bin", "-of-5", "a-of-5.bin", "-of-#.bin"})
    EXPECT_FALSE(matches_pattern("-of-#.*", name)) << name;
  EXPECT_TRUE(matches_pattern("*.distcp", ".hidden.distcp"));
}

TEST(Index, GivesEachFileOneSpelling) {
  const WeightIndex index = parse_weight_index(R"({"metadata": {"weight_map": {"x": "y"}},
      "weight_map": {"a": "d/f", "b": "./d//f", "c": "..f"}, "more": [{"k": "v"}]})");
  EXPECT_THAT(index.files, ElementsAre("d/f", "..f"));
  EXPECT_THAT(index.tensors, ElementsAre(Pair("a", 0), Pair("b", 0), Pair("c", 1)));
}

TEST(Index, RefusesOtherFoldersAndOtherValues) {
  const auto error_for = [](const std::string& map) {
    return error_of([&] { parse_weight_index(R"({"weight_map": )" + map + '}'); });
  };
  for (const char* file : {"../f", "/f", "d/../../f", "d/..", "", "f\\u0000"}) {
    EXPECT_THAT(error_for(cat(R"({"a": ")", file, "\"}")), HasSubstr("outside")) << file;
  }
  for (const char* map : {"[]", "null", R"("f")", R"({"a": 1})", R"({"a": {"b": "f"}})"}) {
    EXPECT_THAT(error_for(map), HasSubstr("expected")) << map;
  }
}

TEST(Safetensors, DataIsCoveredExactlyOnce) {
  const auto error_for = [](const std::string& second, Range span, const Dims& shape = {4}) {
    const std::string header =
        cat(R"({"a": {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]}, ")", second,
            R"(": {"dtype": "U8", "shape": )", shape, R"(, "data_offsets": )",
            Dims{span.begin, span.end}, "}}");
    return error_of_file(safetensors_of(header, "12345678"));
  };
  EXPECT_EQ(error_for("b", {4, 8}), "");
  EXPECT_THAT(error_for("b", {3, 7}), HasSubstr("overlaps"));
  EXPECT_THAT(error_for("b", {5, 9}), HasSubstr("gap"));
  EXPECT_THAT(error_for("a", {4, 8}), HasSubstr("twice"));
  EXPECT_THAT(error_for("b", {4, 4}, {0, int64_t{1} << 40, int64_t{1} << 40}),
              HasSubstr("overflow"));
}

TEST(Pickles, LimitsAreExact) {
  EXPECT_EQ(error_of_pickle(times(100, "N") + '.'), "");
  EXPECT_THAT(error_of_pickle(times(101, "N") + '.'), HasSubstr("100 values"));
  EXPECT_EQ(error_of_pickle('N' + times(398, "2") + '.'), "");
  EXPECT_THAT(error_of_pickle('N' + times(399, "2") + '.'), HasSubstr("400 steps"));
}

TEST(Pickles, ClaimsCostNothing) {
  EXPECT_THAT(error_of_pickle("\x8e" + field_of(UINT64_MAX, 8) + '.'), HasSubstr("ends early"));
  EXPECT_THAT(error_of_pickle("Nr" + field_of(2'000'000, 4) + '.', Pickle::kMostValues),
              HasSubstr("remembers"));
  const std::string pairs =
      "ccollections\nOrderedDict\nq\x01(NN\x86" + times(50, "2") + "l\x85q\x02";
  EXPECT_EQ(error_of_pickle(pairs + "R."), "");
  EXPECT_THAT(error_of_pickle(pairs + "Rh\x01h\x02R."), HasSubstr("100 values"));
}

TEST(TorchSave, AViewStaysInItsStorage) {
  constexpr int64_t kHuge = int64_t{1} << 40;
  EXPECT_EQ(error_of_saved(py_tensor(0, {4, 4}, {1, 4})), "");
  EXPECT_THAT(error_of_saved(py_tensor(1, {4, 4}, {1, 4})), HasSubstr("needs 17 bytes"));
  EXPECT_THAT(error_of_saved(py_tensor(15, {4}, {-1})), HasSubstr("bad size"));
  EXPECT_THAT(error_of_saved(py_tensor(0, {kHuge}, {kHuge})), HasSubstr("overflows"));
  EXPECT_THAT(error_of_saved(py_tensor(INT64_MAX, {1}, {1})), HasSubstr("overflows"));
}

TEST(TorchSave, MembersDoNotOverlap) {
  EXPECT_THAT(error_of_saved(py_tensor(0, {16}, {1}), {"a/data/0", std::string(15, 'x'), 1}),
              HasSubstr("overlaps"));
}

TEST(TorchSave, ADictInsideItselfEnds) {
  EXPECT_THAT(error_of_saved("}q\x01" + py_text("a") + "h\x01s"), HasSubstr("16 nested"));
}

TEST(TorchSave, ALongNameIsRefusedAndNotCut) {
  const std::string tensor = py_tensor(0, {16}, {1});
  EXPECT_EQ(error_of_saved(py_dict({{std::string(1024, 'n'), tensor}})), "");
  EXPECT_THAT(error_of_saved(py_dict({{std::string(5000, 'n'), tensor}})), HasSubstr("1024 bytes"));
}

/// Tensors without elements, which all have one list of empty chunks.
std::string error_of_dcp(const std::vector<std::string>& names, int chunks, int more_fields = 0) {
  std::vector chunk_fields(more_fields, std::pair("x"s, "N"s));
  chunk_fields.insert(chunk_fields.end(), {{"offsets", py_tuple({0})}, {"sizes", py_tuple({0})}});
  const std::string tensor =
      "cm\nTensorStorageMetadata\n)\x81" +
      py_dict({{"properties", py_dict({{"dtype", "ctorch\nuint8\n"}})},
               {"size", py_tuple({0})},
               {"chunks", '(' + py_dict(chunk_fields) + times(chunks, "2") + 'l'}}) +
      "bq\x01";
  std::vector<std::pair<std::string, std::string>> tensors;
  tensors.reserve(names.size());
  for (const std::string& name : names) tensors.emplace_back(name, "h\x01");
  const std::string root =
      py_dict({{"state_dict_metadata", py_dict(tensors)}, {"storage_data", "}"}});
  return error_of([&] { parse_dcp_metadata(tensor + root + '.'); });
}

TEST(DcpMetadata, SharedPartsCannotMultiplyTheWork) {
  EXPECT_EQ(error_of_dcp({"a", "b", "c"}, 1), "");
  EXPECT_THAT(error_of_dcp({"a", "b", "c"}, 20), HasSubstr("the same chunks"));
  EXPECT_THAT(error_of_dcp({"a"}, 1, 100), HasSubstr("64 fields"));
  EXPECT_THAT(error_of_dcp({"a", "a"}, 1), HasSubstr("twice"));
}

TEST(Tiling, OverlapCannotHideAHole) {
  EXPECT_THAT(error_of([] { check_tiling({4}, {{{0}, {2}}, {{1}, {2}}}); }), HasSubstr("overlap"));
}

TEST(Tiling, IsNotQuadratic) {
  constexpr int64_t kSide = 2500;
  std::vector<Box> stripes;
  for (int64_t i = 0; i < kSide; ++i) {
    stripes.push_back({{i, 0}, {1, kSide}});
    stripes.push_back({{0, kSide + i}, {kSide, 1}});
  }
  EXPECT_THAT(error_of([&] { check_tiling({kSide, 2 * kSide}, stripes); }), HasSubstr("limit"));
}

}  // namespace
}  // namespace tpload
