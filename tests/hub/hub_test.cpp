#include "hub/hub.h"

#include "mock_hub.h"
#include "support/environment.h"
#include "support/testing.h"
#include "support/tokenizers.h"

namespace lmsmith {
namespace {

using testing::Contains;
using testing::Each;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

class Hub : public testing::Test {
 protected:
  const std::string weights_ = random_text(1, 100'000);
  const std::map<std::string, std::string> files_ = {{"config.json", "{}"}, {"weights", weights_}};
  TempFolder home_;
  MockHub server_{{files_}};
  const ScopedVariable variables_[6] = {{"HF_HOME", home_.path()}, {"HF_ENDPOINT", server_.url()},
                                        {"HF_TOKEN", "secret"},    {"HF_HUB_CACHE", ""},
                                        {"HF_HUB_OFFLINE", ""},    {"no_proxy", "127.0.0.1"}};
  const fs::path repository_ = home_ / "hub/models--acme--tiny";
};

TEST_F(Hub, FillsTheStandardCacheAndThenAsksForNothing) {
  EXPECT_EQ(hub::cached_snapshot("acme/tiny"), "");
  const fs::path snapshot = hub::fetch("acme/tiny", {"weights"}, {"absent", "config.json"});
  EXPECT_EQ(snapshot, repository_ / "snapshots" / MockHub::kCommit);
  EXPECT_EQ(fs::read_symlink(snapshot / "weights"), "../../blobs/etag-weights");
  EXPECT_EQ(read_file(snapshot / "weights"), weights_);
  EXPECT_EQ(read_file(repository_ / "refs/main"), MockHub::kCommit);
  EXPECT_THAT(server_.take_requests(), Each(HasSubstr("Authorization: Bearer secret")));

  EXPECT_EQ(hub::fetch("acme/tiny", {"weights"}, {"absent", "config.json"}), snapshot);
  EXPECT_EQ(hub::cached_snapshot("acme/tiny"), snapshot);
  EXPECT_EQ(hub::cached_snapshot(std::string("acme/tiny@") + MockHub::kCommit), snapshot);
  EXPECT_THAT(server_.take_requests(), IsEmpty());
}

TEST_F(Hub, CarriesOnAfterABrokenDownload) {
  for (const bool honours_ranges : {true, false}) {
    fs::remove_all(repository_);
    server_.change({.files = files_, .bytes_left = 30'000});
    EXPECT_THAT([] { hub::fetch("acme/tiny", {"weights"}); }, testing::ThrowsMessage<Error>(HasSubstr("carry on")));
    EXPECT_EQ(hub::cached_snapshot("acme/tiny"), "");
    server_.take_requests();

    server_.change({.files = files_, .honours_ranges = honours_ranges});
    EXPECT_EQ(read_file(hub::fetch("acme/tiny", {"weights"}) / "weights"), weights_);
    EXPECT_THAT(server_.take_requests(), Contains(HasSubstr("Range: bytes=30000-")));
  }
}

TEST_F(Hub, FollowsRedirectsWithoutPassingTheTokenOn) {
  MockHub storage({files_});
  server_.change({.files = files_, .storage = storage.url()});
  EXPECT_EQ(read_file(hub::fetch("acme/old", {"weights"}) / "weights"), weights_);
  EXPECT_THAT(storage.take_requests(), testing::ElementsAre(Not(HasSubstr("secret"))));
}

TEST_F(Hub, RefusesWhatIsNotThere) {
  EXPECT_THAT([] { hub::fetch("acme/typo", {"weights"}); }, Refuses("acme/typo", "HF_TOKEN"));
  EXPECT_THAT([] { hub::fetch("acme/tiny", {"absent"}); }, Refuses("acme/tiny", "absent"));
  EXPECT_THAT([] { hub::fetch("acme/tiny", {"../weights"}); }, Refuses("../weights"));
  server_.change({.files = files_, .etag_prefix = "../"});
  EXPECT_THAT([] { hub::fetch("acme/tiny", {"weights"}); }, testing::ThrowsMessage<Error>(HasSubstr("ETag")));
  EXPECT_FALSE(fs::exists(repository_));

  server_.take_requests();
  const ScopedVariable offline("HF_HUB_OFFLINE", "1");
  EXPECT_THAT([] { hub::fetch("acme/tiny", {"weights"}); }, Refuses("HF_HUB_OFFLINE"));
  EXPECT_THAT(server_.take_requests(), IsEmpty());
}

TEST_F(Hub, GivesATokenizerWithoutTheWeights) {
  small_bpe().save_json(home_ / "tokenizer.json");
  server_.change({{{"tokenizer.json", read_file(home_ / "tokenizer.json")}, {"model.safetensors", weights_}}});
  EXPECT_EQ(Tokenizer::load("acme/tiny").fingerprint(), small_bpe().fingerprint());
  EXPECT_THAT(server_.take_requests(), Each(Not(HasSubstr("safetensors"))));
}

TEST(HubName, IsOwnerAndModel) {
  for (const char* name : {"a/b", "openai-community/gpt2@refs/pr/1"}) EXPECT_TRUE(hub::is_name(name)) << name;
  for (const char* name : {"gpt2", "a/b/c", "./a", "/a", "a/", "a/..", "a/b c", "a/b@"})
    EXPECT_FALSE(hub::is_name(name)) << name;
}

}  // namespace
}  // namespace lmsmith
