//! The words of key names that indicate how long their data is needed.
//!
//! An entry matches a word or two adjacent words, in any letter case, also with a final `s`. A
//! wrong entry in `PERMANENT_WORDS` hides a leak, while one in the other lists can lose data.

use std::sync::LazyLock;

use hashbrown::HashSet;

use super::thresholds::MIN_COMPOUND_WORD_LEN;

/// Data that an application can recompute, or that is useless after a short time.
const DISPOSABLE_WORDS: &str =
    "cache cached captcha csrf debounce ephemeral memoize memoized pkce xsrf";
/// With one of these words, a cache's key is a version counter, or a result that is too expensive
/// to compute again.
const DURABLE_CACHE_WORDS: &str =
    "buster embedding epoch gen geocode geocoding namespace ns rev revision stamp translation ver";
/// Disposable in a name with a random id. Otherwise it belongs to a record, and may be its only copy.
const SCRATCH_WORDS: &str = "oauthstate tmp";
/// A rate limiter's counters are disposable, but its settings often have the same prefix.
const LIMITER_WORDS: &str = "ratelimit ratelimiter ratelimiting throttle throttler throttling";
/// With one of these words, a rate limiter's key is a setting or a billing record.
const LIMITER_SETTING_WORDS: &str = "bypass custom exempt max plan quota tier usage";
/// Disposable in a name with a random id, in a shape with TTLs. Otherwise it may be an account's
/// transaction counter, or a permanent record that prevents a replay.
const NONCE_WORDS: &str = "nonce";
/// Disposable in a name with a secret id. Otherwise it may be a chat or a conference talk.
const SESSION_WORDS: &str = "jsessionid phpsessid sess session sessionid usersession websession";
/// With one of these words, a session is an appointment, saved progress or a device's registration.
const DURABLE_SESSION_WORDS: &str = "appointment charging checkout course device editor exam game \
    lesson match meeting parking quiz study survey therapy training workout";
/// Short-lived unless the shape has long TTLs. Data that applications also keep on purpose, such as
/// idempotency records, previews and a user's last presence, does not belong here.
const SHORT_LIVED_WORDS: &str = "authcode autocomplete cooldown failedattempt failedlogin \
    fragment heartbeat limiter loginattempt loginfailure magiclink otp queryresult render \
    rendered reset rl searchresult smscode typing verificationcode verifycode";
/// Short-lived in a name with a random id. Otherwise it may be a temperature or a trial account.
const TEMPORARY_WORDS: &str = "temp temporary";
/// Short-lived in a name with one of `OWNER_WORDS`. Otherwise the shape may mix guests' carts, which
/// expire, with users' carts, which do not.
const CART_WORDS: &str = "basket cart";
const OWNER_WORDS: &str = "anon anonymous guest user";
/// Short-lived in a name with a secret id. Otherwise it may be a record that expires only while
/// it is pending.
const CHALLENGE_WORDS: &str = "challenge confirm verification verify";
/// Disposable in the name of a past time window.
const WINDOW_WORDS: &str = "cooldown limiter rl";
/// Short-lived in the name of a past time window, unless the shape has long TTLs, as statistics
/// and billing records do.
const COUNTER_WORDS: &str =
    "attempt click count counter hit impression limit metric pageview quota stat usage view visit";

const CONVERSATION_WORDS: &str = "agent assistant chat conversation dialog history memory message \
    msg speaker talk thread transcript";
const PERMANENT_WORDS: &[&str] = &[
    // Access control
    "allowlist ban banlist banned blacklist block consent deny denylist lockout optout permission \
     revocation revoke role suppress suspend unsubscribe whitelist",
    // Credentials
    "accesskey apikey apitoken credential licence license offline passkey refresh remember \
     secret seed tokencache totp trusted wallet",
    // Markers that prevent a second use
    "consumed loggedout logout redeemed spent used",
    // Work that is not done yet
    "cron dead delayed dirty dlq draft job outbox pending queue retry schedule task workflow",
    // Records
    "archive audit backup balance billing booking conference invoice ledger log payment reading \
     receipt sensor snapshot subscription",
    CONVERSATION_WORDS,
    // Settings and coordination
    "config fence fencing flag generation lock mutex override policy preference rule seq \
     sequence setting version",
    // An explicit lifetime
    "durable forever geocache keep longlived nocache noexpire noexpiry nonexpiring nottl perm \
     permanent persist pinned saved wishlist",
];
/// A key of a cache with one of these words lists or invalidates other keys, whatever its type.
const CACHE_INDEX_WORDS: &str =
    "dep dependency dependencies ids idx index indexes indices keys tag";
/// A set with one of these words, or of `CACHE_INDEX_WORDS`, lists other keys.
const INDEX_WORDS: &str = "entries id key lookup ref registry";
/// Laravel puts `cache` in the prefix of all that an application stores, also forever.
const FRAMEWORK_PREFIX_WORDS: &str = "database laravel";

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum WordClass {
    Disposable,
    DurableCache,
    Scratch,
    Limiter,
    LimiterSetting,
    Nonce,
    Session,
    DurableSession,
    ShortLived,
    Temporary,
    Cart,
    Owner,
    Challenge,
    Window,
    Counter,
    Conversation,
    Permanent,
    CacheIndex,
    Index,
    FrameworkPrefix,
}

static ENTRIES: LazyLock<HashSet<(WordClass, &[u8])>> = LazyLock::new(|| {
    let lists = [
        (WordClass::Disposable, DISPOSABLE_WORDS),
        (WordClass::DurableCache, DURABLE_CACHE_WORDS),
        (WordClass::Scratch, SCRATCH_WORDS),
        (WordClass::Limiter, LIMITER_WORDS),
        (WordClass::LimiterSetting, LIMITER_SETTING_WORDS),
        (WordClass::Nonce, NONCE_WORDS),
        (WordClass::Session, SESSION_WORDS),
        (WordClass::DurableSession, DURABLE_SESSION_WORDS),
        (WordClass::ShortLived, SHORT_LIVED_WORDS),
        (WordClass::Temporary, TEMPORARY_WORDS),
        (WordClass::Cart, CART_WORDS),
        (WordClass::Owner, OWNER_WORDS),
        (WordClass::Challenge, CHALLENGE_WORDS),
        (WordClass::Window, WINDOW_WORDS),
        (WordClass::Counter, COUNTER_WORDS),
        (WordClass::Conversation, CONVERSATION_WORDS),
        (WordClass::CacheIndex, CACHE_INDEX_WORDS),
        (WordClass::Index, CACHE_INDEX_WORDS),
        (WordClass::Index, INDEX_WORDS),
        (WordClass::FrameworkPrefix, FRAMEWORK_PREFIX_WORDS),
    ];
    let permanent_lists = PERMANENT_WORDS.iter().map(|list| (WordClass::Permanent, *list));
    (lists.into_iter().chain(permanent_lists))
        .flat_map(|(class, list)| list.split(' ').map(move |word| (class, word.as_bytes())))
        .collect()
});

impl WordClass {
    /// `word` must be lowercase.
    pub fn contains_word(self, word: &[u8]) -> bool {
        let entries: &HashSet<(Self, &[u8])> = &ENTRIES;
        let is_entry = |word| entries.contains(&(self, word));
        is_entry(word) || word.strip_suffix(b"s").is_some_and(is_entry)
    }

    /// Also matches words that contain an entry, such as `scheduler`, `userblocks` and `feedcache`.
    fn matches_word(self, word: &[u8]) -> bool {
        let has_entry_of_len = |len: usize| {
            self.contains_word(&word[..len]) || self.contains_word(&word[word.len() - len..])
        };
        self.contains_word(word)
            || self == Self::Permanent && (MIN_COMPOUND_WORD_LEN..word.len()).any(has_entry_of_len)
            || self == Self::Disposable && word.ends_with(b"cache")
    }
}

/// The lowercase words of some text, and each concatenation of two adjacent words.
#[derive(Default)]
pub struct Words {
    single_words: Vec<String>,
    pairs: Vec<String>,
}

impl Words {
    /// Splits each of `texts` at non-letters and at camelCase boundaries.
    pub fn from_texts<'a>(texts: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let mut words = Self::default();
        for text in texts {
            let runs = text.split(|byte| !byte.is_ascii_alphabetic());
            let parts = runs.flat_map(|run| {
                run.chunk_by(|byte, next_byte| {
                    byte.is_ascii_uppercase() || next_byte.is_ascii_lowercase()
                })
            });
            let start = words.single_words.len();
            words
                .single_words
                .extend(parts.map(|part| String::from_utf8_lossy(part).to_ascii_lowercase()));
            words.pairs.extend(words.single_words[start..].windows(2).map(<[String]>::concat));
        }
        words
    }

    /// Whether the last word, or the last two, are of `class`.
    pub fn ends_with_class(&self, class: WordClass) -> bool {
        self.single_words.last().is_some_and(|word| class.matches_word(word.as_bytes()))
            || self.pairs.last().is_some_and(|pair| class.contains_word(pair.as_bytes()))
    }

    /// Returns the first word of `class`.
    pub fn find_word(&self, class: WordClass) -> Option<&str> {
        let single_word = self.single_words.iter().find(|word| class.matches_word(word.as_bytes()));
        let find_pair = || self.pairs.iter().find(|pair| class.contains_word(pair.as_bytes()));
        single_word.or_else(find_pair).map(String::as_str)
    }
}
