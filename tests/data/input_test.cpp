// Files as people save them, and files that are damaged.
#include <archive.h>
#include <archive_entry.h>
#include <fmt/core.h>
#include <zlib.h>
#include <zstd.h>

#include <fstream>
#include <thread>

#include "data/blocks.h"
#include "data/decompress.h"
#include "data/multiple_choice.h"
#include "data/prepare.h"
#include "fixture.h"
#include "tokenizer/llmc_bin.h"

namespace lmsmith {
namespace {

using namespace std::string_literals;
using testing::ElementsAre;
using Input = DataTest;

std::string deflated(std::string text, int window_bits) {
  std::string out(text.size() + 1000, '\0');
  z_stream zlib{reinterpret_cast<Bytef*>(text.data()), static_cast<uInt>(text.size()), 0,
                reinterpret_cast<Bytef*>(out.data()), static_cast<uInt>(out.size())};
  deflateInit2(&zlib, 1, Z_DEFLATED, window_bits, 8, Z_DEFAULT_STRATEGY);
  deflate(&zlib, Z_FINISH);
  out.resize(zlib.total_out);
  deflateEnd(&zlib);
  return out;
}

std::string gzip(const std::string& text) { return deflated(text, 31); }

std::string zstd(const std::string& text) {
  std::string out(ZSTD_compressBound(text.size()), '\0');
  out.resize(ZSTD_compress(out.data(), out.size(), text.data(), text.size(), 1));
  return out;
}

template <class... Integers>
std::string packed(Integers... values) {
  return (std::string(reinterpret_cast<const char*>(&values), sizeof values) + ...);
}

std::string zip_entry(const std::string& name, const std::string& text, uint16_t method = 8,
                      bool sizes_follow = false) {
  const std::string body = method == 0 ? text : deflated(text, -15);
  const std::string sizes = packed<uint32_t, uint32_t, uint32_t>(
      crc32_z(0, reinterpret_cast<const Bytef*>(text.data()), text.size()), body.size(), text.size());
  return "PK\3\4" + packed<uint16_t, uint16_t>(20, sizes_follow ? 8 : 0) + packed(method, 0) +
         (sizes_follow ? std::string(12, '\0') : sizes) + packed<uint32_t>(name.size()) + name + body +
         (sizes_follow ? "PK\7\10" + sizes : "");
}

std::string zip(const std::string& entries) { return entries + "PK\5\6" + std::string(18, '\0'); }

// One file, as libarchive packs it.
std::string packed_by(int (*format)(archive*), int (*filter)(archive*), const char* name, const std::string& text) {
  std::string out(text.size() + 20'000, '\0');
  size_t size = 0;
  archive* writer = archive_write_new();
  format(writer);
  filter(writer);
  archive_write_open_memory(writer, out.data(), out.size(), &size);
  archive_entry* entry = archive_entry_new();
  archive_entry_set_pathname(entry, name);
  archive_entry_set_mode(entry, AE_IFREG | 0644);
  archive_entry_set_size(entry, std::ssize(text));
  archive_write_header(writer, entry);
  archive_write_data(writer, text.data(), text.size());
  archive_entry_free(entry);
  archive_write_free(writer);
  return out.substr(0, size);
}

std::string xz(const std::string& text) {
  return packed_by(archive_write_set_format_raw, archive_write_add_filter_xz, "data", text);
}

std::string utf16(std::u16string_view text, bool big_endian = false) {
  std::string bytes;
  for (const char16_t unit : u"\uFEFF" + std::u16string(text))
    bytes += packed(big_endian ? __builtin_bswap16(unit) : uint16_t{unit});
  return bytes;
}

TEST_F(Input, GivesTheSameTokensHoweverRecordsAreSaved) {
  const std::string first = "{\"text\": \"é 🙂\"}\n";
  const std::string second = "{\"id\": 2, \"text\": \"two\\r\\n\"}";
  const std::string both = first + second;
  const std::u16string wide = u"{\"text\": \"é 🙂\"}\r\n{\"text\": \"two\\r\\n\"}\r\n";
  const std::pair<const char*, std::string> files[] = {
      {"a.jsonl", both},
      {"é and space.JSONL", "\xEF\xBB\xBF\r\n" + first + " \r\n\n" + second + "\r\n"},
      {"little.ndjson", utf16(wide)},
      {"big.json", utf16(wide, true)},
      {"nameless", both},
      {"list.json", "[" + first + "," + second + "]"},
      {"list.jsonl", "[\r\n " + first + ",\r\n" + second + "\r\n]\r\n"},
      {"nameless list", "[\n  {\n" + first.substr(1) + "," + second + "]"},
      {"nameless objects", "{\n" + first.substr(1) + second},
      {"pandas.jsonl", R"({"a": NaN, "b": [-Infinity, "\"NaN"], "text": "é 🙂"})"
                       "\n" +
                           second},
      {"one column.csv", "text\né 🙂\n\"two\r\n\""},
      {"excel.csv", "\xEF\xBB\xBFsep=;\r\nMy data;\r\n;\r\nId; Text \r\n1,5;é 🙂\r\n;\r\n2;\"two\r\n\"\r\n"},
      {"typed.csv", "id, text\n1, é 🙂\n2, \"two\r\n\"\n"},
      {"joined.tsv", "text\tsize\né 🙂\t5\"\ntext\tsize\n\"two\r\n\"\t\n"},
      {"wide.tsv", utf16(u"id\ttext\r1\té 🙂\r2\t\"two\r\n\"\r")},
      {"nameless table", "id,text\n1,é 🙂\n2,\"two\r\n\"\n"},
      {"members.jsonl.gz", gzip(first) + gzip(second) + "\0\0"s},
      {"frames.jsonl.zst", zstd(first) + zstd(second)},
      {"wide.GZ", gzip(utf16(wide))},
      {"a.jsonl.xz", xz(both)},
      {"a.jsonl.bz2", packed_by(archive_write_set_format_raw, archive_write_add_filter_bzip2, "data", both)},
      {"a.tar.gz", packed_by(archive_write_set_format_ustar, archive_write_add_filter_gzip, "d/a.jsonl", both)},
      {"twice.gz", gzip(gzip(both))},
      {"stored.zip", zip(zip_entry("a.jsonl", both, 0))},
      {"code-page.zip", zip(zip_entry("caf\x82 \xff.jsonl", both))},
      {"mac.zip", zip(zip_entry("a/", "", 0) + zip_entry("a/a.jsonl", both, 8, true) + zip_entry("__MACOSX/._a", "x"))},
  };
  for (const auto& [name, contents] : files) {
    const std::vector<Token> ids = ids_of(open(name, contents, {}, small_bpe()));
    EXPECT_EQ(small_bpe().decode(ids), "<|endoftext|>é 🙂<|endoftext|>two\r\n") << name;
    EXPECT_THAT(ids, testing::Contains(299).Times(2));
  }
  EXPECT_EQ(text_of(open("a.jsonl", R"({"text": "a", "body": "b"})", {.text_field = "body"})), "b");
}

TEST_F(Input, TakesTextByteForByte) {
  const std::string text = "{\"a\": 1}\r\n" + std::string(90, 'x') + "\xFF\0 and the rest\xEF\xBB\xBF\r"s;
  EXPECT_EQ(text_of(open("a.txt", text)), text);
  for (const char* prose : {"image, text, and sound\n", "[a note] on {things}", "text\nis all"})
    EXPECT_EQ(text_of(open("nameless", prose)), prose);
  EXPECT_EQ(text_of(open("a.txt", "\xEF\xBB\xBF" + text)), text);
  for (const std::string& bytes : {"\xEF\xBB\xBF" + text, utf16(u"abc"), "PAR1" + text})
    EXPECT_EQ(text_of(open("a.parquet", bytes, {.raw = true})), bytes);
}

TEST_F(Input, GivesTheIdsOfTheWholeTextOnAnyNumberOfThreads) {
  const std::string text = random_text(5, 900'000) + std::string(600'000, 'a') + random_text(6, 1000);
  for (const Special special : {Special::as_text, Special::allowed}) {
    std::vector<Token> expected = small_bpe().encode(text, special);
    expected.insert(expected.begin(), 299);
    for (const int threads : {1, 3}) {
      const DataOptions options{.allow_special = special == Special::allowed, .threads = threads};
      EXPECT_TRUE(ids_of(open("a.txt.gz", gzip(text), options, small_bpe())) == expected);
      EXPECT_TRUE(ids_of(open("a.zip", zip(zip_entry("a.txt", text, 0)), options, small_bpe())) == expected);
    }
  }
}

TEST_F(Input, CutsEvenAnEndlessWordIntoBoundedBlocks) {
  const fs::path path = folder_.write("a.zst", zstd(std::string(kMaxUncutBytes + 5, 'a')));
  BlockReader reader(decompressed(open_file(path)), Content::text, small_bpe());
  std::vector<size_t> sizes;
  for (Block block; reader.next(block);) sizes.push_back(block.bytes.size());
  EXPECT_THAT(sizes, ElementsAre(kMaxUncutBytes, 5));
}

TEST_F(Input, ReadsAPipeOnceAndKeepsNothingOfIt) {
  const DataOptions options{.data = {folder_ / "pipe"}, .val_fraction = 0};
  make_pipe(options.data[0]);
  const std::jthread writer([&] { std::ofstream(options.data[0]) << gzip(R"({"text": "piped"})"); });
  EXPECT_FALSE(implied_tokenizer(options));
  EXPECT_EQ(text_of(open_corpus(options, Tokenizer::bytes()).train), "piped");
  EXPECT_TRUE(fs::is_empty(cache_ / "tokens"));
  EXPECT_THAT([&] { open_corpus(options, Tokenizer::bytes()); }, Refuses("read already"));
}

TEST_F(Input, NamesTheFileThePlaceAndTheCause) {
  const std::string two = "{\"text\": \"a\"}\n\n";
  const std::string shard = shard_of({1, 2, 3});
  std::string many;
  for (int line = 0; line < 20'000; ++line) many += two;
  std::string flipped = zip(zip_entry("a.txt", "some text", 0));
  flipped[36] ^= 1;
  const std::array<std::string, 4> cases[] = {
      {"a.jsonl", R"({"body": "a", "id": 1})", R"("body", "id")", "--text-field"},
      {"a.jsonl", two + R"({"text": null})", "line 3", "null"},
      {"a.jsonl", two + R"({"text": {}})", "line 3", "an object"},
      {"a.jsonl", two + "1", "line 3", "not a JSON object"},
      {"a.jsonl", two + "[]", "line 3", "a list"},
      {"a.jsonl", "{}\r{}\r", "line 1", "CR alone"},
      {"a.jsonl", many + "{\"text\": \"a\n" + many + "?", "line 40001", "not valid JSON"},
      {"a.jsonl", many + "{\"text\": \"a\"}\0{}"s, "line 40001", "NUL"},
      {"a.jsonl", two + "{\"text\":" + std::string(100, '['), "line 3", "nested"},
      {"a.jsonl.zst", zstd(two + std::string(kMaxLineBytes + (1 << 20), ' ')), "line 3", "longer than 64"},
      {"a.jsonl", two + R"({"prompt": "a", "completion": "b"})", "line 3", "mixed"},
      {"a.jsonl", R"({"prompt": "a"})", "line 1", "\"completion\""},
      {"a.jsonl", R"({"messages": [{"role": "user", "content": "a"}]})", "line 1", "assistant"},
      {"a.jsonl", R"({"messages": [{"role": "narrator", "content": "a"}]})", "message 1", "narrator"},
      {"a.jsonl", "\n \n", "no text", ""},
      {"a.json", R"([{"text": "a"}, {"text": 1}])", "item 2", "a number"},
      {"a.json", R"([{"text": "a"}, {"text": "b"} {"text": "c"}])", "item 2", "not valid JSON"},
      {"a.json", R"([{"text": "a"}, {"text": "b"})", "truncated", "byte 29"},
      {"a.json", R"(["a", "b"])", "item 1", "a string"},
      {"a.csv", "question,answer\na,b\n", "question,answer", "--text-field"},
      {"a.csv", "id,text\r\n1,a\r\n\r\n2,b,c\r\n", "row 4", "3 cells"},
      {"a.csv", "prompt,completion\na,b\nc", "row 3", "1 cell"},
      {"a.csv", "id,text\n1,\"a\" b\n2,c\n", "row 2", "quote"},
      {"a.csv", "id,text\n1,a\n2,\"b\n3,c\n", "row 3", "quote"},
      {"a.csv", "text,Text\na,b\n", "two columns", "Text"},
      {"a.csv", "text\ncaf\xE9 noir\n", "row 2", "UTF-8"},
      {"a.csv.zst", zstd("text\n\"" + std::string(kMaxLineBytes + (1 << 20), 'a')), "row 2", "longer than 64"},
      {"a.txt", "", "empty", ""},
      {"a.txt", "\xEF\xBB\xBF", "empty", ""},
      {"a.txt", utf16(u"ab") + "c", "UTF-16", "before byte 7"},
      {"a.txt", utf16(u"no mark at all").substr(2), "UTF-16", "--raw"},
      {"a.txt", "PAR1\x15", "", ""},
      {"a.gz", gzip("PAR1\x15"), "Parquet", "the file itself"},
      {"a.txt", "ARROW1\0\0"s, "", ""},
      {"a.txt", "version https://git-lfs.github.com/spec/v1\n", "Git LFS", "pull"},
      {"a.gz", "<html>not found</html>", "magic", "byte 0"},
      {"a.gz", gzip("text") + "trailing", "damaged", "gzip"},
      {"a.zip", flipped, "damaged", "CRC"},
      {"a.zip", zip(zip_entry("a", "text") + zip_entry("b", "text")), "more than one file", "a, b"},
      {"a.zip", zip(""), "no file", ""},
      {"a.XLSX", zip(zip_entry("a.xml", "<a/>") + zip_entry("b.xml", "<b/>")), "spreadsheet", "CSV"},
      {"a.docx", zip(zip_entry("a.xml", "<a/>")), "document", "plain text"},
      {"a.bin", "\1" + shard.substr(1), "magic", "20240520"},
      {"a.bin", shard.substr(0, 4) + "\2" + shard.substr(5), "version", "byte 4"},
      {"a.bin", shard + "x", "too long", "1030"},
      {"a.bin.gz", gzip(shard.substr(0, 1028)), "truncated", "1028"},
      {"a.bin.gz", gzip(shard_of({1, 256})), "id 256", "offset 1"},
  };
  for (const auto& c : cases) EXPECT_THAT([&] { open(c[0], c[1], {.threads = 3}); }, Refuses(c[0], c[2], c[3])) << c[2];
  for (const auto& entry : fs::directory_iterator(cache_ / "tokens")) EXPECT_NE(entry.path().extension(), ".partial");
}

TEST_F(Input, RefusesEveryTruncation) {
  const std::string text = "some text, some more text";
  const std::pair<std::string, std::string> files[] = {{"a.gz", gzip(text)},
                                                       {"a.zst", zstd(text)},
                                                       {"a.xz", xz(text)},
                                                       {"a.zip", zip(zip_entry("a", text, 8, true))},
                                                       {"train.bin", shard_of({1, 2})}};
  for (const auto& file : files) {
    for (size_t size = 0; size < file.second.size(); ++size) {
      std::ofstream(folder_ / file.first, std::ios::binary) << file.second.substr(0, size);
      ASSERT_THAT([&] { open_corpus({{folder_ / file.first}}, Tokenizer::bytes()); },
                  Refuses(file.first, size < (file.first == "a.xz" ? 6 : 4) ? "" : "truncated"))
          << size;
    }
  }
}

TEST_F(Input, ReadsRwkvsTokensByEitherOfTheirNames) {
  const std::string tokens = packed<uint16_t, uint16_t, uint16_t, uint16_t, uint16_t>(0x8B1F, 0, 65535, 7, 0);
  const std::string index =
      "MMIDIDX\0\0"s + packed(int64_t{1}, uint8_t{8}, int64_t{2}, int64_t{3}, 2, 3, int64_t{0}, int64_t{4});
  folder_.write("d/a.bin", tokens);
  folder_.write("d/a.idx", index + packed(int64_t{0}, int64_t{1}, int64_t{2}));
  const auto read = [&](const char* spec) {
    const DataOptions options{{folder_ / spec}};
    return ids_of(open_for_evaluation(options, implied_tokenizer(options).value_or(small_bpe())));
  };
  for (const char* spec : {"d", "d/a", "d/a.bin", "d/a.idx", "d/a.*"})
    EXPECT_THAT(read(spec), ElementsAre(0x8B1F, 0, 65535, 7, 0)) << spec;
  prepare({{folder_ / "d"}}, Tokenizer::ids_only(65536), {folder_ / "out"});
  EXPECT_EQ(read("out"), read("d"));

  folder_.write("d/a.bin", tokens.substr(2));
  EXPECT_THAT([&] { read("d"); }, Refuses("a.bin", "truncated"));
  for (size_t size = 0; size < index.size(); ++size) {
    std::ofstream(folder_ / "d/a.idx", std::ios::binary) << index.substr(0, size);
    ASSERT_THAT([&] { read("d"); }, Refuses("a.idx")) << size;
  }
}

TEST_F(Input, ReadsMultipleChoiceInBothForms) {
  const auto read = [&](const char* name, const std::string& contents,
                        const Tokenizer& tokenizer = Tokenizer::gpt2_ids()) {
    return read_multiple_choice(folder_.write(name, contents), tokenizer, 256);
  };
  std::string words;
  pack_ids(std::vector<Token>{65535, 26, 0, 1, 2, 1, 'a', 2, ' ', 'b', 2, ' ', 'c'}, 2, words);
  const std::string binary = std::string(BinHeader{BinHeader::kMultipleChoice, 1, {1, 26}}.bytes()) + words;
  const auto line = [](const char* label) {
    return fmt::format(R"({{"ctx": "a", "endings": ["b", "c"], "label": {}}})", label);
  };
  for (const auto& items : {read("a.bin", binary), read("a.jsonl", line("1"), Tokenizer::bytes()),
                            read("a.jsonl.gz", gzip(line("\"1\"")), Tokenizer::bytes())}) {
    ASSERT_EQ(items.size(), 1U);
    EXPECT_THAT(items[0].context, ElementsAre('a'));
    EXPECT_THAT(items[0].endings, ElementsAre(ElementsAre(' ', 'b'), ElementsAre(' ', 'c')));
    EXPECT_EQ(items[0].label, 1);
  }
  for (size_t size = 1020; size < binary.size(); ++size)
    EXPECT_THAT([&] { read("a.bin", binary.substr(0, size)); }, Refuses("a.bin", "truncated"));
  for (const char* label : {"2", "\"\"", "0.5"})
    EXPECT_THAT([&] { read("a.jsonl", line(label), Tokenizer::bytes()); }, Refuses("line 1", "label"));
  EXPECT_THAT([&] { read("a.bin", binary, small_bpe()); }, Refuses("GPT-2"));
  EXPECT_THAT([&] { read("a.bin", shard_of({1})); }, Refuses("magic"));
}

}  // namespace
}  // namespace lmsmith
