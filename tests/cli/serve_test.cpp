// The server, through raw HTTP on loopback. tests/interop has real clients judge its replies.
#include <future>

#include "commands.h"
#include "platform/socket.h"

namespace lmsmith {
namespace {

class Serving : public Commands {
 protected:
  struct Answer {
    int status = 0;
    std::string body;
  };

  void SetUp() override {
    if (LMSMITH_SERVES == 0) GTEST_SKIP() << "this build has no server, since it could not fetch cpp-httplib";
  }

  // A recurrent model, so that a text can be too long to end by itself.
  void start(const std::string& flags = "") {
    train("run", "--model rwkv7 --opt adamw --width 64 --heads 1 --layers 1");
    port_ = os::Socket::listen({os::kLoopback, 0}).port();
    server_.emplace(folder_,
                    fmt::format("serve run --port {} --device cpu --precision fp32 --threads 1 {}", port_, flags));
    ASSERT_TRUE(comes_true([&] { return answer_on(send("GET /health")).status == 200; }));
  }

  static bool comes_true(const std::function<bool()>& condition) {
    for (int time = 0; time < 6000; ++time, std::this_thread::sleep_for(std::chrono::milliseconds(10))) {
      if (condition()) return true;
    }
    return false;
  }

  os::Socket send(std::string_view call, std::string_view body = "",
                  std::string_view headers = "Host: localhost") const {
    os::Socket socket = os::Socket::connect({os::kLoopback, port_}, 10);
    const std::string request =
        fmt::format("{} HTTP/1.1\r\n{}\r\nContent-Length: {}\r\n\r\n{}", call, headers, body.size(), body);
    if (socket && !socket.send(request.data(), std::ssize(request))) return {};
    return socket;
  }

  static Answer answer_on(const os::Socket& socket) {
    std::string bytes;
    for (char byte = 0; socket && socket.receive(&byte, 1);) bytes += byte;
    if (bytes.empty()) return {};
    return {std::stoi(bytes.substr(9, 3)), bytes.substr(bytes.find("\r\n\r\n") + 4)};
  }

  Answer complete(std::string_view body) const { return answer_on(send("POST /v1/completions", body)); }
  bool comes_to_hold(int texts) const {
    return comes_true(
        [&] { return parse_json(answer_on(send("GET /health")).body, "health").at("open_texts") == texts; });
  }

  int port_ = 0;
  std::optional<Process> server_;
};

TEST_F(Serving, ClientsAtOnceEachGetWhatGenerateGives) {
  start("--batch 3");
  std::string prompts;
  std::vector<std::future<Answer>> answers;
  for (int i = 0; i < 8; ++i) {
    const std::string body = dump_json({{"prompt", made_up_text(1 + 5 * i)}, {"max_tokens", 20 - i}, {"seed", i}});
    prompts += body + "\n";
    answers.push_back(std::async(std::launch::async, [this, body] { return complete(body); }));
  }
  folder_.write("prompts.jsonl", prompts);
  std::istringstream lines(run("generate run --prompts prompts.jsonl --device cpu --precision fp32 --threads 1").out);
  for (auto& answer : answers) {
    Json expected;
    lines >> expected;
    const Json got = parse_json(answer.get().body, "the answer");
    EXPECT_EQ(got.at("choices").at(0).at("text"), expected.at("text"));
    EXPECT_EQ(got.at("usage").at("total_tokens"), expected.at("prompt_ids").size() + expected.at("ids").size());
  }
}

TEST_F(Serving, WhatIsNotSupportedOrPastALimitIsRefusedByName) {
  start("--cache 8000");
  const std::pair<const char*, const char*> cases[] = {{R"("logit_bias": {"5": 1})", "logit_bias"},
                                                       {R"("frequency_penalty": 0.5)", "frequency_penalty"},
                                                       {R"("suffix": "b")", "suffix"},
                                                       {R"("made_up": false)", "made_up"},
                                                       {R"("stream_options": {"made_up": 1})", "made_up"},
                                                       {R"("temperature": -1)", "temperature"},
                                                       {R"("temperature": NaN)", "NaN"},
                                                       {R"("max_tokens": 8001)", "max_tokens"},
                                                       {R"("max_tokens": "5")", "max_tokens"},
                                                       {R"("n": 129)", "128"},
                                                       {R"("logprobs": 21)", "logprobs"},
                                                       {R"("stop": [""])", "stop"},
                                                       {R"("logprobs": 20, "n": 9, "max_tokens": 8000)", "logprobs"},
                                                       {R"("prompt": [256])", "prompt"},
                                                       {R"("prompt": [-1])", "prompt"},
                                                       {R"("prompt": [])", "prompt"},
                                                       {"", "not valid JSON"}};
  for (const auto& [field, says] : cases) {
    const Answer answer = complete(fmt::format(R"({{"prompt": "a", {}}})", field));
    EXPECT_EQ(answer.status, 400) << field;
    EXPECT_THAT(parse_json(answer.body, field).at("error").at("message").get<std::string>(), HasSubstr(says));
  }
  EXPECT_THAT(complete(dump_json({{"prompt", std::string(8001, 'a')}})).body, HasSubstr("context of 8000"));
  EXPECT_THAT(complete(dump_json({{"prompt", std::vector<int>(250'000)}})).body, HasSubstr("250000 values"));
  EXPECT_THAT(complete(R"({"prompt": )" + std::string(64, '[')).body, HasSubstr("64 deep"));
  const std::string small = R"({"prompt": "a"})";
  EXPECT_EQ(complete(small + std::string((4 << 20) - small.size(), ' ')).status, 200);
  for (const int size : {(4 << 20) + 1, 40 << 20}) EXPECT_EQ(complete(std::string(size, ' ')).status, 413);
  for (const auto& [body, says] :
       {std::pair{R"({"messages": [{"role": "user", "content": "a"}], "tools": [1]})", "tools"},
        {R"({"messages": [{"role": "user", "content": "a", "images": ["b"]}]})", "images"}}) {
    const Answer answer = answer_on(send("POST /v1/chat/completions", body));
    EXPECT_EQ(answer.status, 400);
    EXPECT_THAT(answer.body, HasSubstr(says));
  }
  EXPECT_EQ(answer_on(send("GET /v1/completions")).status, 405);
  EXPECT_EQ(answer_on(send("POST /v1/embeddings", "{}")).status, 404);
  EXPECT_EQ(
      complete(R"({"prompt": "a", "model": "any", "frequency_penalty": 0.0, "suffix": null, "best_of": 1})").status,
      200);
}

TEST_F(Serving, StrangersAreTurnedAway) {
  start("--api-key secret --allow-host Box");
  const std::pair<const char*, int> cases[] = {{"Host: localhost:1", 200},
                                               {"Host: [::1]:8000", 200},
                                               {"Host: box", 200},
                                               {"Host: 127.0.0.1:9\r\nOrigin: http://127.0.0.1:9", 200},
                                               {"Host: example.test", 403},
                                               {"Host: 127.0.0.1.example.test", 403},
                                               {"Accept: */*", 403},
                                               {"Host: localhost\r\nOrigin: null", 403},
                                               {"Host: localhost:9\r\nOrigin: http://localhost:3000", 403}};
  for (const auto& [headers, status] : cases)
    EXPECT_EQ(answer_on(send("GET /v1/models", "", headers + std::string("\r\nAuthorization: Bearer secret"))).status,
              status)
        << headers;
  for (const char* key : {"", "secre", "secretsecret", "Secret"})
    EXPECT_EQ(
        answer_on(send("POST /v1/completions", "{}", std::string("Host: localhost\r\nAuthorization: Bearer ") + key))
            .status,
        401)
        << key;

  EXPECT_THAT(run(fmt::format("serve run --host 0.0.0.0 --port {}", port_), 2).err, HasSubstr("--api-key"));
  EXPECT_THAT(run(fmt::format("serve run --port {}", port_), 2).err, HasSubstr("--port"));
}

TEST_F(Serving, AFullQueueSaysSoAndAClientThatLeavesFreesItsSlots) {
  start("--cache 1M --batch 2");
  const auto endless = [&](bool stream) {
    return send("POST /v1/completions",
                dump_json({{"prompt", "a"}, {"n", 128}, {"max_tokens", 999999}, {"stream", stream}}));
  };
  os::Socket streamed = endless(true);
  os::Socket whole = endless(false);
  ASSERT_TRUE(comes_to_hold(256));
  EXPECT_EQ(complete(R"({"prompt": "a"})").status, 503);
  streamed = {};
  EXPECT_TRUE(comes_to_hold(128));
  whole = {};
  EXPECT_TRUE(comes_to_hold(0));
  EXPECT_EQ(complete(R"({"prompt": "a"})").status, 200);

  whole = endless(false);
  ASSERT_TRUE(comes_to_hold(128));
  server_->signal(SIGTERM);
  EXPECT_EQ(answer_on(whole).status, 503);
  EXPECT_EQ(server_->finish().status, 0);
}

}  // namespace
}  // namespace lmsmith
