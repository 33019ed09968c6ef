// Decoding a file of sound through libsndfile.
#include <sndfile.h>
#include <taper/text/speech.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <numeric>

#include "base/cancel.h"
#include "base/file.h"
#include "base/mutex.h"
#include "text/speech/samples.h"
#include "text/speech/sound_library.h"

namespace taper::text {

using namespace detail;

namespace {

struct Sndfile {
  SoundLibrary library{
    {"reading a file of sound", "libsndfile.so.1", "TAPER_SNDFILE", "libsndfile1", "libsndfile"}};
  decltype(&sf_open_virtual) open = library.function<decltype(sf_open_virtual)>("sf_open_virtual");
  decltype(&sf_readf_float) read = library.function<decltype(sf_readf_float)>("sf_readf_float");
  decltype(&sf_error) error = library.function<decltype(sf_error)>("sf_error");
  decltype(&sf_strerror) message = library.function<decltype(sf_strerror)>("sf_strerror");
  decltype(&sf_close) close = library.function<decltype(sf_close)>("sf_close");
  // The reason for which a file could not be opened is in a global variable.
  Mutex opening;
};

// Bytes in memory, behind libsndfile's interface of a file.
struct MemoryFile {
  static MemoryFile& of(void* self) { return *static_cast<MemoryFile*>(self); }
  static sf_count_t length(void* self) { return std::ssize(of(self).bytes); }
  static sf_count_t tell(void* self) { return of(self).position; }
  static sf_count_t seek(sf_count_t offset, int whence, void* self) {
    const sf_count_t origin = whence == SEEK_SET ? 0 : whence == SEEK_CUR ? tell(self) : length(self);
    if (offset < -origin || offset > SF_COUNT_MAX - origin) return -1;
    return of(self).position = origin + offset;
  }
  static sf_count_t read(void* out, sf_count_t count, void* self) {
    count = std::min(count, length(self) - tell(self));
    if (count <= 0) return 0;
    std::memcpy(out, of(self).bytes.data() + tell(self), count);
    of(self).position += count;
    return count;
  }

  std::string_view bytes;
  sf_count_t position = 0;
};

// libsndfile has parsers for dozens of old formats, which untrusted bytes need not reach.
void check_sound_format(std::string_view bytes) {
  check(!bytes.empty(), "the file is empty");
  constexpr std::array kStarts{"RIFF", "RIFX", "RF64", "fLaC", "OggS", "ID3", "FORM", "NIST_1A"};
  if (std::ranges::any_of(kStarts, [&](const char* start) { return bytes.starts_with(start); })) return;
  const auto byte = [&](size_t i) { return i < bytes.size() ? static_cast<uint8_t>(bytes[i]) : 0; };
  const bool starts_with_mpeg_frame = byte(0) == 0xFF && (byte(1) & 0xE0) == 0xE0 && (byte(1) & 0x06) != 0;
  if (starts_with_mpeg_frame) return;
  const char* found = "of another kind";
  if (bytes.size() >= 8 && bytes.substr(4, 4) == "ftyp") found = "MP4 or M4A";
  if (bytes.starts_with("\x1A\x45\xDF\xA3")) found = "WebM or Matroska";
  fail(
      "sound must be a WAV, FLAC, Ogg or MP3 file, but this file is {}. `ffmpeg -i FILE sound.flac` converts "
      "it",
      found);
}

// A recorder that writes a WAV file to a pipe cannot fill in the sizes. libsndfile reads to the end if they
// are too large, but finds no sound if they are 0. For such a file this returns a copy with the largest size.
std::optional<std::string> with_open_ended_size(std::string_view bytes) {
  constexpr size_t kChunkHeader = 8;
  constexpr uint32_t kUnknown = 0xFFFFFFFF;
  if (!bytes.starts_with("RIFF")) return std::nullopt;
  const auto size_of_chunk = [&](size_t at) {
    uint32_t size = 0;
    std::memcpy(&size, bytes.data() + at + 4, sizeof size);
    return size_t{size};
  };
  for (size_t at = 12; at + kChunkHeader < bytes.size();) {
    const size_t size = size_of_chunk(at);
    if (bytes.substr(at, 4) == "data") {
      const bool is_finished = size_of_chunk(0) > at && size_of_chunk(0) + kChunkHeader <= bytes.size();
      if (size != 0 || is_finished) break;
      std::string copy(bytes);
      for (const size_t chunk : {size_t{0}, at}) std::memcpy(copy.data() + chunk + 4, &kUnknown, 4);
      return copy;
    }
    at += kChunkHeader + size + size % 2;
  }
  return std::nullopt;
}

void check_sound_length(const SF_INFO& info, sf_count_t frames, double max_seconds) {
  const double frames_a_second = std::min({1.0 * info.samplerate, 48'000.0, 8 * 48'000.0 / info.channels});
  check(static_cast<double>(frames) <= max_seconds * frames_a_second,
        "the sound is over the limit of {} seconds (less above 48 kHz or 8 channels). Split it, or raise "
        "max_seconds",
        show_digits(max_seconds, 9));
  check_sample_count(static_cast<double>(frames));
}

void append_mean_of_channels(std::vector<float>& samples, std::span<const float> frames, int channels) {
  if (channels == 1) {
    samples.insert(samples.end(), frames.begin(), frames.end());
    return;
  }
  for (auto frame = frames.begin(); frame != frames.end(); frame += channels)
    samples.push_back(std::accumulate(frame, frame + channels, 0.0F) / static_cast<float>(channels));
}

// An Ogg file may be a chain of whole streams, of which libsndfile reads only the first. This returns the
// size of the first, which for any other file is all of it.
size_t size_of_first_stream(std::string_view bytes) {
  constexpr size_t kPageHeader = 27;
  constexpr uint8_t kStartsStream = 2;
  bool is_past_start = false;
  for (size_t at = 0; at + kPageHeader <= bytes.size() && bytes.substr(at, 4) == "OggS";) {
    const bool starts_stream = (bytes[at + 5] & kStartsStream) != 0;
    if (starts_stream && is_past_start) return at;
    is_past_start = !starts_stream;
    const std::string_view sizes =
        bytes.substr(at + kPageHeader, static_cast<uint8_t>(bytes[at + kPageHeader - 1]));
    at += kPageHeader + sizes.size();
    for (const char size : sizes) at += static_cast<uint8_t>(size);
  }
  return bytes.size();
}

void append_stream(Audio& audio, std::string_view bytes, double max_seconds) {
  static Sndfile sndfile;
  MemoryFile memory{bytes};
  SF_VIRTUAL_IO io{MemoryFile::length, MemoryFile::seek, MemoryFile::read, nullptr, MemoryFile::tell};
  SF_INFO info{};
  std::unique_lock lock(sndfile.opening);
  const std::unique_ptr<SNDFILE, decltype(&sf_close)> file(sndfile.open(&io, SFM_READ, &info, &memory),
                                                           sndfile.close);
  if (!file)
    fail("the sound is damaged, or in an encoding that libsndfile lacks: {}", sndfile.message(nullptr));
  lock.unlock();
  check_sampling_rate(info.samplerate);
  check(audio.sampling_rate == 0 || audio.sampling_rate == info.samplerate,
        "the sound's rate changes from {} to {} samples a second. Convert it to one rate",
        audio.sampling_rate, info.samplerate);
  audio.sampling_rate = info.samplerate;

  // A stream does not say how long it is, and an MP3 file's length is a guess.
  const bool knows_length =
      info.frames != SF_COUNT_MAX && (info.format & SF_FORMAT_TYPEMASK) != SF_FORMAT_MPEG;
  if (knows_length) check_sound_length(info, info.frames, max_seconds);
  // The header may lie, so it is believed only as far as good compression goes.
  if (knows_length && audio.samples.empty())
    audio.samples.reserve(std::clamp<sf_count_t>(info.frames, 0, 64 * std::ssize(bytes)));

  // It reads no further than the promised length, since a tag may follow the sound.
  const sf_count_t block_frames = std::max(1, (1 << 16) / info.channels);
  std::vector<float> block(block_frames * info.channels);
  for (sf_count_t left = knows_length ? info.frames : SF_COUNT_MAX; left > 0;) {
    stop_if_cancelled();
    const sf_count_t frames = sndfile.read(file.get(), block.data(), std::min(left, block_frames));
    if (sndfile.error(file.get()) != SF_ERR_NO_ERROR)
      fail("the sound is damaged: {}", sndfile.message(file.get()));
    check(frames > 0 || !knows_length,
          "the sound is damaged: it lacks {} of the {} samples that its header promises", left, info.frames);
    if (frames <= 0) break;
    check_sound_length(info, std::ssize(audio.samples) + frames, max_seconds);
    append_mean_of_channels(audio.samples, std::span(block).first(frames * info.channels), info.channels);
    left -= frames;
  }

  // An MP3 file's first frame may give its length, and libsndfile stops there even if another file follows.
  constexpr size_t kMaxTrailerBytes = 2048;
  const std::string_view unread = bytes.substr(std::min<size_t>(memory.position, bytes.size()));
  check(
      (info.format & SF_FORMAT_TYPEMASK) != SF_FORMAT_MPEG || unread.size() <= kMaxTrailerBytes ||
          unread.substr(0, kMaxTrailerBytes).find("APETAGEX") != std::string_view::npos,
      "the MP3 file goes on for {} bytes past the length that it states, as joined files do. `ffmpeg -i FILE "
      "sound.flac` converts it",
      unread.size());
}

}  // namespace

Audio Audio::from_bytes(std::string_view bytes, double max_seconds) {
  check(max_seconds > 0, "max_seconds must be positive, not {}", max_seconds);
  check_sound_format(bytes);
  const std::optional<std::string> mended = with_open_ended_size(bytes);
  Audio audio;
  for (std::string_view rest = mended ? *mended : bytes; !rest.empty();) {
    stop_if_cancelled();
    const size_t size = size_of_first_stream(rest);
    append_stream(audio, rest.substr(0, size), max_seconds);
    rest.remove_prefix(size);
  }
  check_samples(audio.samples);
  return audio;
}

Audio Audio::from_file(const std::string& path, double max_seconds) {
  return with_error_context(path, [&] { return from_bytes(read_file(path).text(), max_seconds); });
}

}  // namespace taper::text
