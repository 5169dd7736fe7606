//! Every tuning number of the audit. A `_RATIO` of N compares two counts as N to 1.

use crate::policy::duration::{DAY, HOUR, MINUTE, SECOND};
use crate::types::Millis;

// Passes

/// Keys per database that a sample pass reads. Scans run in hash order, so the sample is uniform.
pub const SAMPLE_PASS_KEY_COUNT: u64 = 1 << 16;
pub const MAX_SAMPLE_PASSES: usize = 4;
/// A subshape that the last of these passes finds gets one additional pass.
pub const MAX_COUNT_PASSES: usize = 3;

// Cluster: bounds on memory and on the time of a step

/// Unclassified keys that one clustering round mines.
pub const MAX_ROUND_SAMPLE_COUNT: usize = 2048;
pub const MAX_SHAPE_COUNT: usize = 1024;
/// Only this many leading and trailing bytes of a name determine its shape.
pub const NAME_HEAD_LEN: usize = 192;
pub const NAME_TAIL_LEN: usize = 64;
/// After this many ids, the remainder of a name is one id.
pub const MAX_TEMPLATE_ID_COUNT: usize = 24;
/// A separator with more distinct affixes than this is part of the ids.
pub const MAX_OUTLIER_AFFIX_COUNT: usize = 32;

// Cluster: evidence

/// Fewer occurrences of a word or affix than this may be a coincidence.
pub const MIN_REPEAT_COUNT: usize = 3;
/// Distinct values that indicate an id at a position.
pub const MIN_DISTINCT_IDS: usize = 8;
/// Values that establish the typical width and alphabet of an id.
pub const MIN_REPRESENTATIVE_COUNT: usize = 32;
/// Keys of a partial sample that support a template without text ids.
pub const MIN_TEMPLATE_KEY_COUNT: usize = 4;
/// A difference in TTLs is significant if its probability under a random assignment is lower.
pub const SIGNIFICANCE_LEVEL: f64 = 0.001;
/// Two id formats merge into one shape if each has this many keys with a TTL.
pub const MIN_MERGE_TTL_COUNT: usize = 2;
/// An affix is dominant if all keys with its separator outnumber its own by less than this.
pub const DOMINANT_AFFIX_RATIO: usize = 4;
/// A byte is a literal if its count exceeds the mean count of the binary bytes by this.
pub const LITERAL_BYTE_RATIO: usize = 4;
/// A constant number of up to this many digits may be a version, as in `oauth2`.
pub const MAX_VERSION_LEN: usize = 2;

// Cluster: slots

/// A width is fixed if it has this percentage of the values.
pub const MIN_FIXED_WIDTH_PERCENT: usize = 90;
/// A fixed width must outnumber the two adjacent widths by this.
pub const ADJACENT_WIDTH_RATIO: usize = 100;
/// A token may be shorter than the sampled ones by their width divided by this, or by the minimum.
pub const WIDTH_TOLERANCE_DIVISOR: usize = 4;
pub const MIN_WIDTH_TOLERANCE: usize = 2;
/// A text id may be this many times as long as the longest sampled one.
pub const MAX_TEXT_WIDTH_RATIO: usize = 2;
/// Values are outliers if all values outnumber them by this, for each kind of outlier.
pub const METADATA_OUTLIER_RATIO: usize = 20;
pub const PUNCTUATION_OUTLIER_RATIO: usize = 5;
/// This many distinct words may be outliers in a sample of any size.
pub const MAX_OUTLIER_WORD_COUNT: usize = 2;
/// A longer value is not a metadata name such as `next_id`.
pub const MAX_METADATA_NAME_LEN: usize = 24;

// Cluster: tokens

/// A random id of this length does not resemble a word or a number by chance.
pub const MIN_LONG_ID_LEN: usize = 16;
/// Ids with a restricted alphabet, such as hex, are recognizable from this length.
pub const MIN_RESTRICTED_ID_LEN: usize = 8;
/// Changes between digits, lowercase and uppercase that indicate a random token.
pub const MIN_CLASS_TRANSITIONS: usize = 3;
/// Case changes count only if the length exceeds the uppercase count by at most this.
pub const MAX_LENGTH_TO_UPPERCASE_RATIO: usize = 3;
/// A longer sequence of letters may be a word concatenated to an id.
pub const MAX_WORD_LEN: usize = 10;
/// Letters that identify a word concatenated to an id, as `ses` does in `session3fa85f64`.
pub const MIN_STEM_LEN: usize = 3;
/// A stem, suffix, word or separator is a literal if all tokens outnumber it by at most this.
pub const LITERAL_STEM_RATIO: usize = 25;
pub const LITERAL_SUFFIX_RATIO: usize = 100;
pub const LITERAL_WORD_RATIO: usize = 50;
pub const LITERAL_SEPARATOR_RATIO: usize = 5;
/// Short values are tokens only if ambiguous values outnumber the others by at most this.
pub const MAX_AMBIGUOUS_TOKEN_RATIO: usize = 3;

// Cluster: words

/// More distinct words than an application has key families under one prefix.
pub const HIGH_CARDINALITY_WORD_COUNT: usize = 64;
/// Two words have comparable key counts, or comparable shares of TTLs, within this ratio.
pub const MAX_FREQUENCY_RATIO: usize = 8;
/// The fewest distinct words that can be an id, given the strongest supporting evidence.
pub const MIN_DISTINCT_WORDS: usize = 4;
/// The number of distinct words is compared with these if an id follows them.
pub const MIN_WORDS_BEFORE_ID_AND_WORD: usize = 16;
pub const MIN_WORDS_BEFORE_FINAL_ID: usize = 24;
/// A word terminates an id if all words after its separator outnumber it by at most this. The first
/// applies if that separator also delimits the name's fields.
pub const DELIMITED_TERMINATOR_RATIO: usize = 50;
pub const TERMINATOR_RATIO: usize = 6;

// Collect

/// Past this many (shape, rule) pairs, the keys of a new pair count as unclassified.
pub const MAX_SHAPE_RULE_PAIRS: usize = 4096;
/// Keys per shape whose size is probed.
pub const SIZE_SAMPLE_COUNT: usize = 64;
/// Persistent keys per shape whose idle time is probed. A share has a standard error of up to 3%.
pub const PERSISTENT_SAMPLE_COUNT: usize = 256;
/// The table that filters names for the library patterns has 2 to this power entries.
pub const GRAM_FILTER_BITS: u32 = 13;
/// A longer string (in bytes) or collection (in elements) is always measured.
pub const MAX_ESTIMATED_STRING_LEN: u64 = 16 << 10;
pub const MAX_ESTIMATED_COLLECTION_LEN: u64 = 128;
/// The size estimate for a key's table entry and object header, and for a collection's element.
pub const KEY_OVERHEAD_BYTES: u64 = 40;
pub const ELEMENT_BYTES: u64 = 16;
/// Retained key names are truncated to this length.
pub const MAX_RETAINED_NAME_LEN: usize = 1024;
/// Past this many related keys of a type, any is presumed to exist, which errs towards `keep`.
pub const MAX_RELATED_KEY_COUNT: usize = 4096;
/// The key prefixes for which the longest TTL is recorded, and the length of their leading word.
pub const MAX_TTL_PREFIX_COUNT: usize = 1024;
pub const MAX_PREFIX_WORD_LEN: usize = 16;

// Classify: TTLs

/// TTLs are common in a shape if this many of its keys, and this percentage, have one.
pub const MIN_EXPIRING_COUNT: u64 = 10;
pub const MIN_EXPIRING_PERCENT: u64 = 5;
/// This many suffice at any percentage, since leaked keys accumulate and expiring ones do not.
pub const SUFFICIENT_EXPIRING_COUNT: u64 = 1_000;
/// The longest TTL of short-lived data, such as a daily counter. A longer TTL is a retention period,
/// from which some keys may be exempt on purpose.
pub const MAX_SHORT_TTL_MS: Millis = 2 * DAY;
/// The mean size, with name and overhead, from which keys hold more than a counter, a cursor or a flag.
pub const MIN_CACHE_ENTRY_BYTES: u64 = 256;
/// Fewer persistent keys may be deliberate exceptions, and expiring them would free little memory.
pub const MIN_PERSISTENT_COUNT: u64 = 10;
pub const MIN_PERSISTENT_PERCENT: u64 = 2;
/// Keys that were created again after they expired. One may be a deliberate change of lifetime.
pub const MIN_RECREATED_COUNT: u64 = 3;

// Classify: idle times

/// A key is long idle after this time or its shape's longest TTL, whichever is longer.
pub const MIN_LONG_IDLE_MS: Millis = 7 * DAY;
pub const MIN_LONG_IDLE_PERCENT: usize = 33;
/// Persistent keys are in use if this percentage was used within this time, for either pair. A
/// steady leak is below both once it is three weeks old.
pub const IN_USE_LIMITS: [(Millis, usize); 2] = [(HOUR, 5), (7 * DAY, 33)];
/// Recent use is a sign only if the idle times span this long.
pub const MIN_OBSERVED_TIME_MS: Millis = 2 * MINUTE;
/// From this uptime on, idle times span the uptime. A younger server's keys may be a fresh import.
pub const MIN_OBSERVED_UPTIME_MS: Millis = DAY;

// Classify: names

/// An entry of the word lists that has this length also matches a part of a word.
pub const MIN_COMPOUND_WORD_LEN: usize = 5;
/// A random id of this length is a secret. ULIDs and ObjectIds, which identify records, are shorter.
pub const MIN_SECRET_ID_LEN: usize = 27;
/// The length of a blockchain account's address, with and without `0x`.
pub const ADDRESS_ID_LENS: [usize; 2] = [40, 42];
/// A shape's names have dates if this percentage does. Fewer may be ids that resemble dates.
pub const MIN_DATED_PERCENT: usize = 90;
/// A number is a date only within these distances of the time of the audit.
pub const MAX_WINDOW_AGE_MS: Millis = 15 * 365 * DAY;
pub const MAX_WINDOW_LEAD_MS: Millis = 3 * 365 * DAY;
/// The greatest offset from UTC, since a date may be in any time zone.
pub const TIME_ZONE_MARGIN_MS: Millis = 14 * HOUR;
/// The presumed length of a window that is named after its Unix time.
pub const UNIX_TIME_WINDOW_MS: Millis = DAY;
/// The leading fields of a name that may be a queue's name.
pub const MAX_QUEUE_NAME_FIELDS: usize = 8;

// Verify

/// The text of all candidate patterns. A compiled pattern takes up to 17 times its text.
pub const MAX_TOTAL_PATTERN_BYTES: usize = 192 << 10;
/// Past this many of a shape's own keys, only one per interval is checked: a miss harms no data.
pub const MAX_FULLY_CHECKED_KEYS: u64 = 1 << 16;
pub const KEY_CHECK_INTERVAL: u64 = 64;
/// A pattern may miss this percentage of its shape, as `[0-9]*[0-9]` misses one-digit numbers.
pub const MAX_MISSED_PERCENT: u64 = 5;
/// The character classes that a pattern specifies for an id of variable width.
pub const MAX_LEADING_CLASS_COUNT: usize = 4;
/// The `ttl` of a `renew` rule without other evidence, and the minimum for an index.
pub const DEFAULT_RENEW_TTL_MS: Millis = 30 * DAY;
/// The `ttl` for a leak whose keys have none. It exceeds a monthly window and the usual session.
pub const DEFAULT_LEAK_TTL_MS: Millis = 31 * DAY;
/// A remaining TTL is rounded up to one of these, since applications set round values.
pub const ROUND_TTLS: [(Millis, &[i64]); 4] = [
    (SECOND, &[1, 2, 5, 10, 15, 30]),
    (MINUTE, &[1, 2, 5, 10, 15, 20, 30]),
    (HOUR, &[1, 2, 3, 4, 6, 8, 12]),
    (DAY, &[1, 2, 3, 7, 14, 30, 31, 60, 90, 100, 180, 365, 730, 1825, 3650, 36_500]),
];

// Render: the rows of each list, and widths in columns

pub const MAX_UNRULED_SHAPES: usize = 30;
pub const MAX_EXPIRING_SHAPES: usize = 10;
pub const MAX_LARGEST_KEYS: usize = 10;
pub const MAX_PREVIEWS_PER_RULE: usize = 50;
pub const MAX_TOTAL_PREVIEWS: usize = 500;
/// The default rows of each list of the text report, which must fit one screen.
pub const MAX_TEXT_LEAKS: usize = 4;
pub const MAX_TEXT_UNKNOWN_SHAPES: usize = 3;
pub const MAX_TEXT_LIBRARIES: usize = 2;
pub const MAX_TEXT_LIBRARY_NAMES: usize = 5;
pub const MAX_TEXT_MEMORY_ROWS: usize = 3;
pub const MAX_TEXT_RULES: usize = 50;
/// redis-cli prefixes a line with up to 5 characters, and the total must fit 100 columns.
pub const MAX_LINE_WIDTH: usize = 95;
/// A longer pattern with character classes is shown with names for its ids, such as `<uuid>`.
pub const MAX_PATTERN_LABEL_LEN: usize = 36;
pub const MAX_QUOTED_NAME_WIDTH: usize = 60;
/// Memory outside keys gets a note from this size on, if `used_memory` exceeds it by at most the ratio.
pub const MIN_NOTED_OTHER_BYTES: u64 = 16 << 20;
pub const NOTED_OTHER_BYTES_RATIO: u64 = 3;
