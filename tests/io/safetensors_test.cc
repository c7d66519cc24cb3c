#include "flexattn/safetensors.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <random>

#include "core/check.h"
#include "io/file.h"
#include "io/printable.h"
#include "io/scratch_folder.h"
#include "support/errors.h"

namespace flexattn {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;
using Names = std::set<std::string>;

std::string length_prefix(std::uint64_t length) {
  return {reinterpret_cast<const char*>(&length), sizeof length};
}

std::string file_bytes(const std::string& header, const std::string& data = "") {
  return length_prefix(header.size()) + header + data;
}

std::string entry(const char* name, const char* dtype, const char* shape, const char* offsets) {
  return concat('"', name, R"(":{"dtype":")", dtype, R"(","shape":[)", shape,
                R"(],"data_offsets":[)", offsets, "]}");
}

std::string bytes_of(const Tensor& tensor) {
  const Tensor dense = tensor.to(tensor.dtype());
  return {static_cast<const char*>(dense.data()), dense.numel() * size_of(dense.dtype())};
}

void expect_error(ErrorCode code, const std::string& part, const std::function<void()>& call) {
  EXPECT_TRUE(test::fails_with(code, {part}, call)) << "expected: " << part;
}

class Safetensors : public testing::Test {
 protected:
  SafetensorsFile open(const std::string& bytes) const {
    return SafetensorsFile::open(folder_.write("file", bytes));
  }

  const test::ScratchFolder folder_;
  const std::string path_ = folder_.path("file");
  const std::map<std::string, Tensor> small_ = {{"x", std::vector<float>{1, 2}}};
};

// Its header has an odd length, and its tensors are neither sorted nor aligned.
std::string untidy_file() {
  return file_bytes(
      concat("{", entry("scalar", "F32", "", "3,7"), R"(, "__metadata__": {"k\u00e9y": "a\nb"},)",
             entry("none", "I64", "4,0", "3,3"), ",", entry("wide", "U64", "1", "7,15"), ",",
             entry("deep", "U8", "1,1,1,1,1,1,1,1,1", "15,16"),
             R"(,"flags":{"data_offsets":[0,3],"extra":{"shape":[-1.5]},"shape":[3],)",
             R"("dtype":"BOOL"}}  )"),
      "\x00\x01\x7f\x00\x00\xc0\x3f"s + "12345678" + "9");
}

TEST_F(Safetensors, ReadsAnyOrderAndAlignment) {
  const auto file = open(untidy_file());
  EXPECT_EQ(file.metadata(), (SafetensorsMetadata{{"k\xc3\xa9y", "a\nb"}}));
  std::string listing;
  for (const StoredTensor& tensor : file.tensors()) {
    listing += concat(tensor.name, ":", tensor.stored_dtype, ":", tensor.bytes, " ");
  }
  EXPECT_EQ(listing, "deep:U8:1 flags:BOOL:3 none:I64:0 scalar:F32:4 wide:U64:8 ");

  const Tensor scalar = file.read("scalar");
  EXPECT_EQ(scalar.get({}), 1.5);
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(scalar.data()) % 64, 0U);
  EXPECT_EQ(file.read("none").sizes(), Dims({4, 0}));
  EXPECT_EQ(bytes_of(file.read("flags")), "\x00\x01\x01"s);
  EXPECT_TRUE(open(file_bytes(R"({"__metadata__":null})")).tensors().empty());
}

TEST_F(Safetensors, RefusesATensorOnlyWhenItIsRead) {
  const auto file = open(untidy_file());
  EXPECT_FALSE(file.find("wide")->dtype.has_value());
  EXPECT_EQ(file.find("wid"), nullptr);
  expect_error(ErrorCode::unsupported, "'wide' has the unsupported dtype 'U64'",
               [&] { file.read("wide"); });
  EXPECT_EQ(bytes_of(file.read_bytes("wide")), "12345678");
  expect_error(ErrorCode::limit_exceeded, "'deep' has 9 dimensions", [&] { file.read("deep"); });
  expect_error(ErrorCode::bad_file, "no tensor 'q'; it has 'deep', 'flags'",
               [&] { file.read("q"); });
  fs::resize_file(path_, 8);
  expect_error(ErrorCode::bad_file, "truncated after it was opened", [&] { file.read("scalar"); });
}

TEST_F(Safetensors, ReadsOneTensorOfAHugeFile) {
  constexpr std::int64_t kHole = std::int64_t{1} << 33;
  const std::string head =
      file_bytes(concat("{", entry("huge", "U8", "8589934592", "0,8589934592"), ",",
                        entry("last", "U8", "2", "8589934592,8589934594"), "}"));
  std::ofstream(path_, std::ios::binary)
          .write(head.data(), std::ssize(head))
          .seekp(kHole + std::ssize(head))
      << "ab";
  EXPECT_EQ(bytes_of(SafetensorsFile::open(path_).read("last")), "ab");
}

TEST_F(Safetensors, RefusesInconsistentHeaders) {
  const std::string a = entry("a", "U8", "4", "0,4");
  const auto one = [](const char* dtype, const char* shape, const char* offsets) {
    return "{" + entry("a", dtype, shape, offsets) + "}";
  };
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "starts with zeros"},
      {" ", "not valid JSON"},
      {"{" + a, "not valid JSON"},
      {"{" + a + "}x", "not valid JSON"},
      {"{" + a + "}\0x"s, "not valid JSON"},
      {"{\"\xff\":{}}", "not valid JSON"},
      {std::string(1000000, '['), "header is not a JSON object"},
      {R"({"a":{"x":)" + std::string(1000000, '['), "nests deeper than 16"},
      {R"({"a":[]})", "'a' is not a JSON object"},
      {R"({"a":null})", "'a' is not a JSON object"},
      {R"({"\u001b[2J\n":1})", R"('\x1b[2J\x0a' is not)"},
      {"{\"" + std::string(100000, 'n') + "\":1}", "nnn...' is not"},
      {R"({"a":{"dtype":"U8","shape":[4]}})", "has no 'data_offsets'"},
      {R"({"a":{"dtype":8}})", "needs a string for 'dtype'"},
      {R"({"a":{"shape":4}})", "needs a list of integers"},
      {R"({"a":{"shape":[2],"shape":[2]}})", "has 'shape' twice"},
      {R"({"__metadata__":{"n":1}})", "metadata needs a string for 'n'"},
      {R"({"__metadata__":{"n":"1","n":"2"}})", "metadata has 'n' twice"},
      {"{" + a + "," + a + "}", "lists 'a' twice"},
      {"{" + a + "," + entry("b", "U8", "2", "2,4") + "}", "'a' and 'b' overlap"},
      {one("U8", "2", "2,4"), "bytes 0 to 2, before tensor 'a', belong to no tensor"},
      {one("U8", "2", "0,2"), "too long: its header describes 2 bytes of data, but it holds 4"},
      {one("U8", "8", "0,8"), "truncated: its header describes 8 bytes of data, but it holds 4"},
      {one("F32", "4", "0,4"), "has 4 bytes, but its dtype and shape need 16"},
      {one("F32", "4611686018427387905", "0,4"), "need 2^63 or more"},
      {one("U8", "-4", "0,4"), "needs a list of integers"},
      {one("U8", "4.0", "0,4"), "needs a list of integers"},
      {one("U8", "[4]", "0,4"), "needs a list of integers"},
      {one("U8", "4", "18446744073709551612,0"), "needs a list of integers"},
      {one("U8", "4", "4,0"), "after its end"},
      {one("U8", "4", "0,4,4"), "3 data offsets"},
  };
  for (const auto& test : cases) {
    expect_error(ErrorCode::bad_file, test.second, [&] { open(file_bytes(test.first, "1234")); });
  }
}

TEST_F(Safetensors, RefusesOtherFiles) {
  const auto open_path = [](const std::string& path) {
    return [path] { SafetensorsFile::open(path); };
  };
  expect_error(ErrorCode::bad_file, "No such file", open_path(path_));
  expect_error(ErrorCode::bad_file, "is a directory", open_path(folder_.path()));
  expect_error(ErrorCode::bad_file, "not a file name", open_path(path_ + "\0x"s));
  ASSERT_EQ(::mkfifo(folder_.path("pipe").c_str(), 0600), 0);
  expect_error(ErrorCode::bad_file, "not a regular file", open_path(folder_.path("pipe")));
  expect_error(ErrorCode::bad_file, "no safetensors file", [&] { open(length_prefix(~0ULL)); });

  folder_.write("file", length_prefix(kMaxSafetensorsHeaderBytes + 1));
  fs::resize_file(path_, kMaxSafetensorsHeaderBytes + 9);
  expect_error(ErrorCode::limit_exceeded, "the limit is 100000000", open_path(path_));
}

TEST_F(Safetensors, SaysWhatAnotherFileIs) {
  const std::string zip = "PK\3\4"s + std::string(26, '\0');
  const std::pair<std::string, std::string> cases[] = {
      {"version https://git-lfs.github.com/spec/v1\noid sha256:12\nsize 5\n", "Git LFS pointer"},
      {"\x93NUMPY\1\0v\0{'descr': '<f4'}"s, ".npy"},
      {zip + "q.npy", ".npz archive"},
      {zip + "model/data.pkl", "PyTorch file"},
      {"\x80\2\x8a\nl\xfc\x9c"
       "F\xf9 j\xa8P",
       "pickle"},
      {"GGUF\3\0\0\0\1\0\0\0"s, "GGUF"},
      {"\n<!DOCTYPE html><html>", "HTML page"},
      {"", "empty"},
      {R"({"model_type": "llama"})", "JSON file, but no checkpoint's index"},
      {"Entry not found", "starts with 'Entry not found'"},
  };
  for (const auto& test : cases) {
    expect_error(ErrorCode::bad_file, test.second, [&] { open(test.first); });
  }
  // These lengths start as a pickle and as JSON do.
  for (const std::size_t length : {0x280, 0x7b}) {
    const std::string whole = file_bytes("{}" + std::string(length - 2, ' '));
    EXPECT_TRUE(open(whole).tensors().empty());
    expect_error(ErrorCode::bad_file, "is truncated", [&] { open(whole.substr(0, 20)); });
  }
}

TEST_F(Safetensors, OpensACheckpointByItsFolderOrIndex) {
  const auto open_folder = [&] { return SafetensorsFile::open(folder_.path()); };
  const auto index = [&](const std::string& map) {
    return folder_.write("model.safetensors.index.json",
                         concat("\xef\xbb\xbf{\r\n\"weight_map\": {", map, "}}"));
  };
  folder_.write("pytorch_model.bin", "");
  expect_error(ErrorCode::bad_file, "no safetensors file; it has 'pytorch_model.bin'", open_folder);
  save_safetensors(folder_.path("a.safetensors"), small_);
  EXPECT_EQ(open_folder().read("x").get({1}), 2);
  save_safetensors(folder_.path("b.safetensors"),
                   {{"x", std::vector<float>{7, 8}}, {"y", std::vector<float>{3}}});
  expect_error(ErrorCode::bad_file, "no model.safetensors.index.json", open_folder);

  const std::string path = index(R"("y": "b.safetensors", "x": "a.safetensors")");
  for (const SafetensorsFile& file : {open_folder(), SafetensorsFile::open(path)}) {
    EXPECT_EQ(file.tensors().size(), 2U);
    EXPECT_EQ(file.read("x").get({1}), 2);
    EXPECT_EQ(file.read("y").get({0}), 3);
    EXPECT_TRUE(file.files()[file.find("y")->file].ends_with("b.safetensors"));
  }

  folder_.write("pointer", "version https://git-lfs.github.com/spec/v1\n");
  const std::pair<std::string, std::string> cases[] = {
      {R"("x": "c", "y": "b.safetensors", "z": "d")", "2 of its 3 shards are missing: 'c', 'd'"},
      {R"("x": "../a.safetensors")", "no file within its folder"},
      {concat(R"("x": ")", folder_.path("a.safetensors"), '"'), "no file within its folder"},
      {R"("x": 1)", "no file within its folder"},
      {R"("y": "a.safetensors")", "a.safetensors: has no tensor 'y'"},
      {R"("x": "pointer")", "pointer: is a Git LFS pointer"},
      {R"("x": "a.safetensors",)", "not valid JSON"},
      {R"("x": )" + std::string(1000, '['), "nests deeper"},
  };
  for (const auto& test : cases) {
    index(test.first);
    expect_error(ErrorCode::bad_file, test.second, open_folder);
  }
}

TEST_F(Safetensors, NeverMixesTwoVersionsOfAFile) {
  save_safetensors(path_, small_);
  const auto replaced = SafetensorsFile::open(path_);
  save_safetensors(path_, {{"y", std::vector<float>{3, 4}}});
  EXPECT_EQ(replaced.read("x").get({1}), 2);

  fs::last_write_time(path_, fs::last_write_time(path_) - std::chrono::seconds(1));
  const auto overwritten = SafetensorsFile::open(path_);
  folder_.write("file", folder_.read("file").replace(10, 1, "z"));
  expect_error(ErrorCode::bad_file, "changed after it was opened", [&] { overwritten.read("y"); });
}

TEST_F(Safetensors, AWriterThatIsKilledLeavesNothingBehind) {
  if (io::Descriptor probe; !probe.open(folder_.path(), O_WRONLY | O_TMPFILE, 0600)) {
    GTEST_SKIP() << "this file system has no unnamed files";
  }
  folder_.write("file", "old");
  for (const int signal : {SIGTERM, SIGKILL}) {
    for (const char* name : {"file", "new"}) {
      const pid_t child = ::fork();
      if (child == 0) {
        io::OutputFile file(folder_.path(name));
        file.write("half");
        std::raise(signal);
        ::_exit(0);
      }
      int status = 0;
      ASSERT_EQ(::waitpid(child, &status, 0), child);
      EXPECT_EQ(WTERMSIG(status), signal);
    }
  }
  EXPECT_EQ(folder_.read("file"), "old");
  EXPECT_EQ(folder_.names(), Names{"file"});
}

TEST_F(Safetensors, RefusesEveryTruncation) {
  const std::string whole = untidy_file();
  for (std::size_t size = 0; size < whole.size(); ++size) {
    expect_error(ErrorCode::bad_file, "is truncated", [&] { open(whole.substr(0, size)); });
  }
}

TEST_F(Safetensors, DamagedFilesAreRefusedOrConsistent) {
  constexpr std::string_view kBytes = "0123456789{}[],:\"-e \xff";
  std::mt19937 random(1);
  int accepted = 0;
  for (int round = 0; round < 1000; ++round) {
    std::string bytes = untidy_file();
    bytes[random() % bytes.size()] = kBytes[random() % kBytes.size()];
    try {
      const auto file = open(bytes);
      ++accepted;
      for (const StoredTensor& tensor : file.tensors()) {
        if (tensor.dtype == DType::f32) {
          EXPECT_EQ(bytes_of(file.read(tensor.name)), bytes.substr(tensor.offset, tensor.bytes));
        }
      }
    } catch (const Error& error) {
      EXPECT_EQ(error.code(), ErrorCode::bad_file) << error.what();
    }
  }
  EXPECT_GT(accepted, 0);
  EXPECT_LT(accepted, 500);
}

TEST_F(Safetensors, WritesTheFormat) {
  save_safetensors(path_, {{"a", std::vector<std::uint8_t>{7}}, {"b", std::vector<float>{1.5F}}},
                   {{"k", "v"}});
  EXPECT_EQ(folder_.read("file"),
            file_bytes(R"({"__metadata__":{"k":"v"},)"
                       R"("a":{"data_offsets":[4,5],"dtype":"U8","shape":[1]},)"
                       R"("b":{"data_offsets":[0,4],"dtype":"F32","shape":[1]}}     )",
                       "\x00\x00\xc0\x3f\x07"s));
}

TEST_F(Safetensors, RoundTripsEveryDtypeAndView) {
  const Tensor values = Tensor(std::vector<float>{0, 1, 2, 3, 4, 5}).view({2, 3});
  std::map<std::string, Tensor> tensors = {
      {"", values.select(0, 1).select(0, 1)},
      {"empty", values.slice(1, 0, 0)},
      {"repeated \"\n", values.expand({2, 2, 3})},
      {"reversed", Tensor(values.data_as<float>() + 5, {6}, {.strides = {-1}})}};
  for (int i = 0; i <= static_cast<int>(DType::fp8_e4m3); ++i) {
    const auto dtype = static_cast<DType>(i);
    tensors[concat(dtype)] = values.to(dtype).transpose(0, 1);
  }
  save_safetensors(path_, tensors);
  const auto file = SafetensorsFile::open(path_);
  EXPECT_EQ(file.tensors().size(), tensors.size());
  for (const auto& [name, tensor] : tensors) {
    const Tensor loaded = file.read(name);
    EXPECT_EQ(loaded.dtype(), tensor.dtype()) << name;
    EXPECT_EQ(loaded.sizes(), tensor.sizes()) << name;
    EXPECT_EQ(bytes_of(loaded), bytes_of(tensor)) << name;
    EXPECT_EQ(file.find(name)->offset % size_of(tensor.dtype()), 0U) << name;
  }
}

TEST_F(Safetensors, AFailedSaveChangesNothing) {
  folder_.write("file", "old");
  const Tensor large = Tensor::zeros(DType::f32, {10000});
  const auto save = [](const std::string& path, const std::string& name, const Tensor& tensor) {
    return [=] { save_safetensors(path, {{name, tensor}}); };
  };
  expect_error(ErrorCode::invalid_argument, "'x' is not defined", save(path_, "x", Tensor()));
  expect_error(ErrorCode::invalid_argument, "UTF-8", save(path_, "\xff", large));
  expect_error(ErrorCode::invalid_argument, "__metadata__", save(path_, "__metadata__", large));
  expect_error(ErrorCode::bad_file, "No such file", save(folder_.path("no/file"), "x", large));
  expect_error(ErrorCode::bad_file, "Is a directory", save(folder_.path(), "x", large));

  // A limit on file sizes stands in for a disk that fills half-way.
  rlimit before = {};
  ASSERT_EQ(::getrlimit(RLIMIT_FSIZE, &before), 0);
  const rlimit small = {20000, before.rlim_max};
  std::signal(SIGXFSZ, SIG_IGN);
  ASSERT_EQ(::setrlimit(RLIMIT_FSIZE, &small), 0);
  expect_error(ErrorCode::bad_file, "File too large", save(path_, "x", large));
  ASSERT_EQ(::setrlimit(RLIMIT_FSIZE, &before), 0);

  EXPECT_EQ(folder_.read("file"), "old");
  EXPECT_EQ(folder_.names(), Names{"file"});
}

TEST_F(Safetensors, SavingKeepsLinksAndPermissions) {
  const mode_t before = ::umask(027);
  fs::create_symlink("file", folder_.path("link"));
  save_safetensors(folder_.path("link"), {});
  ::umask(before);
  EXPECT_EQ(fs::status(path_).permissions(), fs::perms{0640});

  fs::permissions(path_, fs::perms{0664});
  save_safetensors(folder_.path("link"), small_);
  EXPECT_TRUE(fs::is_symlink(folder_.path("link")));
  EXPECT_EQ(fs::status(path_).permissions(), fs::perms{0664});
  EXPECT_EQ(SafetensorsFile::open(path_).read("x").get({1}), 2);
  EXPECT_EQ(folder_.names(), (Names{"file", "link"}));

  fs::create_symlink("loop", folder_.path("loop"));
  expect_error(ErrorCode::bad_file, "symbolic links",
               [&] { save_safetensors(folder_.path("loop"), small_); });
}

TEST_F(Safetensors, SavesIntoAPipe) {
  const std::string pipe = folder_.path("pipe");
  ASSERT_EQ(::mkfifo(pipe.c_str(), 0600), 0);
  const int reader = ::open(pipe.c_str(), O_RDONLY | O_NONBLOCK);
  ASSERT_GE(reader, 0);
  save_safetensors(pipe, small_);
  std::string bytes(1000, '\0');
  bytes.resize(std::max<ssize_t>(::read(reader, bytes.data(), bytes.size()), 0));
  ::close(reader);
  EXPECT_TRUE(fs::is_fifo(pipe));
  EXPECT_EQ(open(bytes).read("x").get({1}), 2);
}

TEST(Printable, EscapesWhatATerminalWouldObey) {
  EXPECT_EQ(io::printable("caf\xc3\xa9 \xf0\x9f\x99\x82"), "caf\xc3\xa9 \xf0\x9f\x99\x82");
  EXPECT_EQ(io::printable("a\r\n\x1b\x7f"), R"(a\x0d\x0a\x1b\x7f)");
  EXPECT_EQ(io::printable("\xc2\x9b \xe2\x80\xa8"), R"(\xc2\x9b \xe2\x80\xa8)");
  EXPECT_EQ(io::printable("\x9b \xc0\xaf \xed\xa0\x80 \xe2\x80"),
            R"(\x9b \xc0\xaf \xed\xa0\x80 \xe2\x80)");
}

}  // namespace
}  // namespace flexattn
