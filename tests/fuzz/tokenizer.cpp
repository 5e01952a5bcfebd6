// Tokenizer files. The input is llm.c's .bin, RWKV's World vocabulary, or a tokenizer.json with a tokenizer_config.json
// after a form feed, or a vocab.json with that and then a merges.txt.
#include "fuzz.h"
#include "tokenizer/llmc_bin.h"
#include "tokenizer/rwkv_world.h"

void lmsmith::fuzz(std::string_view input) {
  if (BinHeader::peek(input).magic == BinHeader::kTokenizer) {
    write_llmc_tokenizer(parse_llmc_tokenizer(input, "input"));
    return;
  }
  if (is_world_vocabulary(input)) {
    parse_world_vocabulary(input, "input").encode(input);
    return;
  }
  const auto next_json = [&] {
    const std::string_view part = next_part(input);
    return part.empty() ? "{}" : part;
  };
  const std::string_view first = next_json();
  const fs::path folder = as_file("tokenizer_config.json", next_json()).parent_path();
  fs::remove(folder / "tokenizer.json");
  as_file(input.empty() ? "tokenizer.json" : "vocab.json", first);
  as_file("merges.txt", input);

  const Tokenizer tokenizer = Tokenizer::load(folder.string());
  for (const Token id : tokenizer.encode(first, Special::allowed)) require(id >= 0 && id < tokenizer.size());
  tokenizer.merges();
  tokenizer.encode_chat({{ChatMessage{"user", "ab"}}});
}
