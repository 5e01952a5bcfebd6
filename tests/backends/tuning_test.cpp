// The table that --tune keeps.
#include "backends/cuda_target/tuning_table.h"
#include "support/environment.h"
#include "support/testing.h"

namespace lmsmith::cuda {
namespace {

size_t choice_of(const std::string& setting, const std::string& product, size_t measured) {
  return TuningTable(setting).choose(product, 8, [=] { return measured; });
}

TEST(TuningTable, RepeatsTheFirstChoiceForEachCardAndProduct) {
  const TempFolder cache;
  const ScopedVariable variable("LMSMITH_CACHE", cache.path());
  EXPECT_EQ(choice_of("card/a 1", "4x4", 3), 3);
  EXPECT_EQ(choice_of("card/a 1", "4x40", 5), 5);
  EXPECT_EQ(choice_of("card/a 1", "4x4", 6), 3);
  EXPECT_EQ(choice_of("card/a 2", "4x4", 6), 6);
  EXPECT_EQ(read_file(cache / "tuning/card-a-1.txt"), "3 4x4\n5 4x40\n");
}

TEST(TuningTable, MeasuresAgainWhereItIsDamagedOrCannotBeKept) {
  const TempFolder cache;
  const ScopedVariable variable("LMSMITH_CACHE", cache.path());
  cache.write("tuning/card.txt", "13 4x4\n\xff\n2 4x");
  EXPECT_EQ(choice_of("card", "4x4", 1), 1);
  EXPECT_EQ(choice_of("card", "4x4", 2), 1);

  const ScopedVariable blocked("LMSMITH_CACHE", cache.write("file", ""));
  EXPECT_EQ(choice_of("card", "4x4", 4), 4);
}

}  // namespace
}  // namespace lmsmith::cuda
