#include "cli/tables.h"

#include <set>
#include <utility>

#include "core/check.h"
#include "expr/names.h"
#include "io/file.h"
#include "io/header.h"
#include "io/printable.h"

namespace flexattn::cli {
namespace {

std::set<std::string> words_in(const std::string& text) {
  std::set<std::string> words;
  std::string word;
  for (const char c : text + ' ') {
    if (expr::is_name_char(c)) {
      word += c;
    } else if (!word.empty()) {
      words.insert(std::exchange(word, {}));
    }
  }
  return words;
}

// Whether `word` can stand for a table. `q` is a position, although the file has such a tensor.
bool is_table_name(const std::string& word) {
  return words_in(word).contains(word) && !expr::is_digit(word[0]) && !expr::is_reserved(word);
}

// The parser lists the names that it was given, which leaves out the tensors that were not read.
std::string other_names(const std::optional<SafetensorsFile>& file) {
  return file ? concat("; ", file->path(), " has ", io::some_names(file->tensors()))
              : "; --tables FILE adds a file's tensors";
}

}  // namespace

void require_no_input(const SafetensorsFile& input, const std::string& output) {
  io::require_distinct(input.path(), output);
  for (const std::string& shard : input.files()) {
    io::require_distinct(shard, output);
  }
}

Tables::Tables(std::optional<SafetensorsFile> file, const std::vector<std::string>& aliases)
    : file_(std::move(file)) {
  for (const std::string& alias : aliases) {
    const std::size_t equals = alias.find('=');
    const std::string name = alias.substr(0, equals);
    require(equals != std::string::npos && is_table_name(name),
            "--capture needs NAME=TENSOR, with an identifier other than score, b, h, q and kv as "
            "NAME, not ",
            io::quote(alias));
    require(aliases_.emplace(name, alias.substr(equals + 1)).second, "--capture gives ",
            io::quote(name), " twice");
  }
}

std::vector<Captured> Tables::named_in(const std::string& text) {
  std::vector<Captured> captures;
  for (const std::string& word : words_in(text)) {
    const bool aliased = aliases_.contains(word);
    if (!file_ || !is_table_name(word) || (!aliased && file_->find(word) == nullptr)) {
      continue;
    }
    if (!loaded_.contains(word)) {
      loaded_.emplace(word, Captured(file_->read(aliased ? aliases_[word] : word), word));
    }
    captures.push_back(loaded_.at(word));
  }
  return captures;
}

template <class Mod>
Mod Tables::parse(const std::string& text, const char* what) {
  const std::vector<Captured> captures = named_in(text);
  try {
    return Mod::parse(text, captures);
  } catch (const Error& error) {
    const std::string message = error.what();
    const bool unknown = message.find("unknown name") != std::string::npos;
    fail(error.code(), what, ": ", message, unknown ? other_names(file_) : "");
  }
}

MaskMod Tables::parse_mask(const std::string& text) { return parse<MaskMod>(text, "mask"); }

// Whether it parses as a mask, once a number stands in for the score.
bool Tables::is_condition(const std::string& score) {
  std::string mask;
  std::string word;
  for (const char c : score + ' ') {
    if (expr::is_name_char(c)) {
      word += c;
    } else {
      mask += concat(word == "score" ? "(q/1)" : word, c);
      word.clear();
    }
  }
  try {
    return MaskMod::parse(mask, named_in(mask)).defined();
  } catch (const Error&) {
    return false;
  }
}

ScoreMod Tables::parse_score(const std::string& text) {
  require(!is_condition(text), "--score ", io::quote(text),
          " is true or false, so it would make each score 1 or 0 and hide no key: a condition goes "
          "in --mask");
  return parse<ScoreMod>(text, "score mod");
}

}  // namespace flexattn::cli
