// Datasets by their name on the hub.
#include "../hub/mock_hub.h"
#include "fixture.h"

namespace lmsmith {
namespace {

class HubData : public DataTest {
 protected:
  std::string parts_of(const std::string& url) const {
    const Corpus corpus = open_corpus({.data = {url}, .val_fraction = 0}, Tokenizer::bytes());
    return text_of(corpus.train) + " | " + text_of(corpus.validation);
  }

  MockHub::Behaviour behaviour_{.files = {{".gitattributes", "*.parquet"},
                                          {"README.md", "# A dataset"},
                                          {"load.py", "pass"},
                                          {"data/train-0.jsonl", R"({"text": "a"})"},
                                          {"data/train-1.jsonl", R"({"text": "b"})"},
                                          {"data/validation-0.jsonl", R"({"text": "v"})"},
                                          {"more/deep/c.csv", "text\nc"}},
                                .etags = {{"data/train-0.jsonl", "a"},
                                          {"data/train-1.jsonl", "b"},
                                          {"data/validation-0.jsonl", "v"},
                                          {"more/deep/c.csv", "c"}}};
  MockHub hub_{behaviour_};
  ScopedVariable endpoint_{"HF_ENDPOINT", hub_.url()};
  ScopedVariable home_{"HF_HOME", folder_ / "hub"};
  ScopedVariable hub_cache_{"HF_HUB_CACHE", folder_ / "hub/hub"};
  ScopedVariable online_{"HF_HUB_OFFLINE", "0"};
  ScopedVariable proxy_{"no_proxy", "127.0.0.1"};
};

TEST_F(HubData, TakesAFileAFolderAGlobOrAll) {
  EXPECT_EQ(parts_of("hf://datasets/acme/tiny/data/train-1.jsonl"), "b | ");
  EXPECT_EQ(parts_of("hf://datasets/acme/tiny/**/*.csv"), "c | ");
  EXPECT_EQ(parts_of("hf://datasets/acme/tiny/data/"), "a\3b | v");
  EXPECT_EQ(parts_of("hf://datasets/acme/tiny@main"), "a\3b\3c | v");
  EXPECT_TRUE(fs::exists(folder_ / "hub/hub/datasets--acme--tiny/snapshots" / MockHub::kCommit / "more/deep/c.csv"));
  hub_.take_requests();
  EXPECT_EQ(parts_of("hf://datasets/acme/tiny/data"), "a\3b | v");
  EXPECT_THAT(hub_.take_requests(), testing::IsEmpty());

  EXPECT_THAT([&] { parts_of("hf://datasets/acme/tiny/*.parquet"); }, Refuses("no data files"));
  EXPECT_THAT([&] { parts_of("hf://datasets/acme/tiny/../other"); }, Refuses("not plain"));
  EXPECT_THAT([&] { parts_of("hf://acme/tiny"); }, Refuses("hf://datasets/OWNER/NAME"));
}

TEST_F(HubData, NeverTakesAPartOfADatasetForTheWhole) {
  behaviour_.stumbles_on = "train-1";
  behaviour_.stumbles = 100;
  hub_.change(behaviour_);
  EXPECT_THROW(parts_of("hf://datasets/acme/tiny/data"), Error);
  {
    const ScopedVariable offline("HF_HUB_OFFLINE", "1");
    EXPECT_THAT([&] { parts_of("hf://datasets/acme/tiny/data"); }, Refuses("no whole copy"));
  }
  behaviour_.stumbles_on = "cursor=3";
  behaviour_.stumbles = 2;
  hub_.change(behaviour_);
  EXPECT_EQ(parts_of("hf://datasets/acme/tiny/data"), "a\3b | v");
}

}  // namespace
}  // namespace lmsmith
