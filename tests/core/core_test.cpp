#include <cmath>
#include <nlohmann/json.hpp>

#include "core/dtype.h"
#include "core/random.h"
#include "core/units.h"
#include "io/json.h"
#include "support/testing.h"

namespace lmsmith {
namespace {

float rounded(float value, DType type) {
  uint32_t storage = 0;
  store_element(&storage, type, 0, value);
  return load_element(&storage, type, 0);
}

TEST(DType, EveryCodeSurvivesARoundTrip) {
  for (const DType type : {DType::bf16, DType::f16, DType::e4m3, DType::e5m2}) {
    for (uint32_t code = 0; code < 1U << (8 * size_of(type)); ++code) {
      const float value = load_element(&code, type, 0);
      uint32_t again = 0;
      store_element(&again, type, 0, value);
      if (std::isfinite(value)) {
        ASSERT_EQ(again, code) << name_of(type);
      }
    }
  }
}

TEST(DType, RoundsToEvenAndKeepsTheEdges) {
  EXPECT_EQ(rounded(257, DType::bf16), 256);
  EXPECT_EQ(rounded(259, DType::bf16), 260);
  EXPECT_EQ(rounded(2049, DType::f16), 2048);
  EXPECT_EQ(rounded(65519, DType::f16), 65504);
  EXPECT_EQ(rounded(65520, DType::f16), INFINITY);
  EXPECT_EQ(rounded(0x1p-24F, DType::f16), 0x1p-24F);
  EXPECT_EQ(rounded(-1e9, DType::e4m3), -448);
  EXPECT_EQ(rounded(1e9, DType::e5m2), 57344);
  for (const DType type : {DType::bf16, DType::f16, DType::e4m3, DType::e5m2}) {
    EXPECT_TRUE(std::isnan(rounded(NAN, type)));
  }
}

TEST(Random, MatchesPhiloxsPublishedVector) {
  EXPECT_THAT(philox(0, 0, 0, 0, 0).word, testing::ElementsAre(0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8));
  EXPECT_GT(uniform(0), 0);
  EXPECT_LT(uniform(~0U), 1);
}

TEST(Units, ReadsAndWritesSizes) {
  EXPECT_EQ(parse_bytes("8GiB", "--memory-limit"), 8 * kGiB);
  EXPECT_EQ(parse_bytes("1.5 mb", "--memory-limit"), 1500000);
  for (const char* bad : {"", "GiB", "-1G", "8 gigs", "nan"}) {
    EXPECT_THAT([&] { parse_bytes(bad, "--memory-limit"); }, Refuses("--memory-limit", "8GiB"));
  }
  EXPECT_EQ(format_bytes(3 * kMiB / 2), "1.5 MiB");
  EXPECT_EQ(format_count(124439808), "124M");
  EXPECT_EQ(format_count(999999), "1M");
  EXPECT_EQ(format_duration(187), "3m 07s");
  EXPECT_EQ(counted(1, "layer"), "1 layer");
  EXPECT_EQ(counted(0, "micro-batch", "es"), "0 micro-batches");
}

TEST(File, AnUncommittedWriteLeavesTheOldFileAndNothingElse) {
  const TempFolder folder;
  const fs::path path = folder.write("a.txt", "old");
  AtomicFile(path).write("new");
  EXPECT_EQ(read_file(path), "old");
  EXPECT_EQ(std::distance(fs::directory_iterator(folder.path()), {}), 1);
}

TEST(File, NamesWhatCannotBeRead) {
  const TempFolder folder;
  EXPECT_THAT([&] { read_file(folder / "gone.txt"); }, Refuses("gone.txt", "No such file"));
  EXPECT_THAT([&] { read_file(folder.path()); }, Refuses("folder"));
  EXPECT_EQ(read_file(folder.write("empty", "")), "");
}

TEST(Json, RefusesBadSyntaxAndDeepNesting) {
  EXPECT_THAT([] { parse_json("{\"a\":", "x.json"); }, Refuses("x.json", "not valid JSON"));
  EXPECT_THAT([] { parse_json(std::string(100000, '['), "x.json"); }, Refuses("nested"));
  EXPECT_EQ(parse_json("\"\\\"" + std::string(100, '[') + "\"", "x.json"), "\"" + std::string(100, '['));
  EXPECT_EQ(dump_json("a\xff"), "\"a\xEF\xBF\xBD\"");
}

}  // namespace
}  // namespace lmsmith
