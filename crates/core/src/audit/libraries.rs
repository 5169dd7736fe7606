//! The keys of well-known libraries, one row for each. Keys that match different patterns never
//! share a shape, so no rule for a leak covers a key that a library needs.

use std::sync::LazyLock;

use super::thresholds::DEFAULT_RENEW_TTL_MS;
use crate::policy::duration::{DAY, HOUR};
use crate::types::KeyType::{self, Hash, List, Set, Stream, String, ZSet};
use crate::types::Millis;
use RetentionPolicy::{Disposable, Expiring, Index, Keep, KeepWithDependents};

pub struct Library {
    pub name: &'static str,
    /// The repository and the files that `patterns` was checked against.
    pub source: &'static str,
    pub patterns: &'static [LibraryPattern],
}

pub struct LibraryPattern {
    pub key_types: &'static [KeyType],
    /// Separated by spaces.
    pub globs: &'static str,
    pub retention: RetentionPolicy,
    /// What the keys are, and how to limit their growth.
    pub reason: &'static str,
    /// Set if an application may use the same names, so that other keys must confirm the library.
    pub confirmation: Option<ConfirmationScope>,
    /// Identifies these keys under a custom name, which `globs` does not match.
    pub related_keys: Option<RelatedKeys>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RetentionPolicy {
    Keep,
    /// As `Keep`. While such a key has no TTL, the library also needs its disposable keys.
    KeepWithDependents,
    /// The library does not delete the key, and does not use it after this duration.
    Disposable(Millis),
    /// The library sets a TTL by default. That is one sign for a leak, and needs another.
    Expiring,
    /// The key lists strings that all have a TTL, so it needs the longest of theirs, and at least
    /// `min_ttl`. They share the part of its name that precedes `marker`.
    Index {
        min_ttl: Millis,
        marker: &'static str,
    },
}

/// Where a key of another pattern of the library must exist.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ConfirmationScope {
    SameDb,
    AnyDb,
}

#[derive(Clone, Copy)]
pub enum RelatedKeys {
    /// The name is `<queue>:…`, and `<queue><suffix>` exists for one suffix of each group.
    Suffixes(&'static [&'static [(&'static str, KeyType)]]),
    /// `<prefix><name>` exists.
    Prefix(&'static str, KeyType),
    /// The name is `[<namespace>:]<word>`, and this key exists in the same namespace.
    Sibling(&'static str, KeyType),
    /// A set `<word>` and hashes `<word>:<id>` exist, and the name's first field is `<word>`.
    IdSet,
}

const ANY_TYPE: &[KeyType] = &KeyType::ALL;

const BULLMQ_RELATED_KEYS: RelatedKeys = RelatedKeys::Suffixes(&[
    &[(":id", String)],
    &[(":meta", Hash)],
    &[(":events", Stream), (":wait", List)],
]);

/// Patterns that need no confirmation take precedence, and then earlier ones.
#[rustfmt::skip]
pub const LIBRARIES: &[Library] = &[
    // Node.js
    define_library("BullMQ", "taskforcesh/bullmq: src/classes/queue-keys.ts", &[
        define_pattern(&[Hash], "bull:*:meta", Keep, "the settings of a BullMQ queue"),
        define_pattern(&[Hash], "bull:* {bull}:* *:bull:*", Keep,
            "BullMQ's waiting and finished jobs have the same shape; trim them with removeOnComplete \
             and removeOnFail").with_related_keys(BULLMQ_RELATED_KEYS),
        define_pattern(ANY_TYPE, "bull:* {bull}:* *:bull:*", Keep,
            "BullMQ's queue and its id counter; trim finished jobs with removeOnComplete")
            .with_related_keys(BULLMQ_RELATED_KEYS),
    ]),
    define_library("Bee-Queue", "bee-queue/bee-queue: lib/queue.js", &[
        define_pattern(&[String], "bq:*:id", Keep, "a Bee-Queue id counter"),
        define_pattern(&[Hash, List, Set, ZSet], "bq:*", Keep,
            "Bee-Queue's jobs and queues; trim finished jobs with removeOnSuccess").require_confirmation(),
    ]),
    define_library("Kue", "Automattic/kue: lib/queue/job.js, lib/redis.js", &[
        define_pattern(&[Set], "*:job:types", Keep, "the job types of Kue"),
        define_pattern(ANY_TYPE, "q:job:* q:jobs* q:ids q:stats:work-time {q}:*", Keep,
            "Kue's jobs, queues and id counter; trim finished jobs with removeOnComplete").require_confirmation(),
    ]),
    define_library("Keyv", "jaredwray/keyv: the Redis adapter's src/index.ts, in versions with useRedisSets", &[
        define_pattern(&[Set], "namespace:keyv sets:namespace:*", Keep,
            "Keyv lists its keys here in order to clear them; turn off useRedisSets"),
    ]),
    define_library("rate-limiter-flexible", "animir/node-rate-limiter-flexible: lib/RateLimiterRedis.js", &[
        define_pattern(&[String], "rlflx:* *:rlflx:*", Keep,
            "rate-limiter-flexible writes no TTL for a duration of 0, which is a permanent block"),
    ]),
    define_library("Upstash Ratelimit", "upstash/ratelimit-js: src/analytics.ts", &[
        define_pattern(&[ZSet], "*@upstash/ratelimit*:events:[0-9]*", Disposable(90 * DAY),
            "Upstash Ratelimit adds a key of analytics each hour, and never applies its retention of \
             90 days"),
    ]),
    define_library("connect-redis", "tj/connect-redis: index.ts", &[
        define_pattern(&[String], "sess:????????????????????????????????", Expiring,
            "connect-redis gives each session a TTL unless disableTTL is on"),
    ]),

    // Python
    define_library("Celery", "celery/kombu: transport/redis.py, pidbox.py; celery/celery: backends/{base,rpc}.py", &[
        define_pattern(&[List], r"*.reply.celery.pidbox *.reply.celery.pidbox\x06\x16[0-9]", Disposable(HOUR),
            "Celery's replies to an inspect or ping whose caller has disconnected; nothing reads them"),
        define_pattern(&[List], r"*\x06\x16[0-9]", Keep,
            "a Celery queue, which holds waiting tasks; if it grows, add workers")
            .with_related_keys(RelatedKeys::Prefix("_kombu.binding.", Set)),
        define_pattern(&[Set], "*_kombu.binding.* *_kombu.binding_permanent.*", Keep,
            "Celery routes its tasks by these bindings"),
        define_pattern(&[String], "*celery-task-meta-* *celery-taskset-meta-*", Disposable(DAY),
            "Celery's task results, which never expire if result_expires is off; set it"),
        define_pattern(&[List], "celery", Keep,
            "a Celery queue, which holds waiting tasks; if it grows, add workers").require_confirmation(),
        define_pattern(&[Hash, ZSet], "unacked unacked_index *:unacked *:unacked_index", Keep,
            "Celery's running and scheduled tasks, which it redelivers if a worker fails").require_confirmation(),
        define_pattern(&[List], "????????-????-????-????-????????????", Disposable(DAY),
            "named like the task results that Celery's rpc backend leaves unread beside its broker's \
             keys; set task_ignore_result").require_confirmation(),
    ]),
    define_library("RedBeat", "sibson/redbeat: redbeat/schedulers.py", &[
        define_pattern(ANY_TYPE, "*redbeat:*", Keep, "RedBeat's schedule of periodic tasks"),
    ]),
    define_library("RQ", "rq/rq: rq/job.py, rq/scripts.py", &[
        define_pattern(&[Hash, Stream], "rq:job:* rq:results:*", Keep,
            "RQ's waiting jobs have no TTL by design; for finished ones, set result_ttl and failure_ttl"),
        define_pattern(ANY_TYPE, "rq:*", Keep, "RQ's queues, registries and pause flag"),
    ]),
    define_library("Dramatiq", "Bogdanp/dramatiq: dramatiq/brokers/redis/dispatch.lua", &[
        define_pattern(&[List, Hash, Set, ZSet], "*dramatiq:* *:__heartbeats__ *:__acks__.*", Keep,
            "Dramatiq's queues and messages; dead_message_ttl limits the dead ones"),
        define_pattern(&[List, Hash, ZSet], "*.msgs *.XQ *.DQ", Keep,
            "Dramatiq's queues and messages; dead_message_ttl limits the dead ones").require_confirmation(),
    ]),
    define_library("arq", "python-arq/arq: arq/constants.py", &[
        define_pattern(ANY_TYPE, "arq:queue* arq:job:* arq:result:* arq:in-progress:* arq:retry:* arq:abort", Keep,
            "arq's queue, jobs and results, whose TTLs it manages"),
    ]),
    define_library("Huey", "coleifer/huey: huey/storage.py", &[
        define_pattern(ANY_TYPE, "huey.*", Keep, "Huey's queue, schedule and unread results"),
    ]),
    define_library("APScheduler", "agronholm/apscheduler 3.10: apscheduler/jobstores/redis.py", &[
        define_pattern(&[Hash, ZSet], "*apscheduler.jobs *apscheduler.run_times", Keep,
            "APScheduler's jobs and their run times"),
    ]),
    define_library("django-cacheops", "Suor/django-cacheops: cacheops/lua/cache_thing.lua, query.py", &[
        define_pattern(&[Set], "schemes:* *:schemes:*", Keep,
            "django-cacheops reads these sets to invalidate a table's queries").require_confirmation(),
        define_pattern(&[Set, String], "conj:*:* *:conj:*:*", Keep,
            "django-cacheops finds the queries to invalidate here; trim them with reapconjs").require_confirmation(),
        define_pattern(&[String], "q:???????????????????????????????? as:*", Keep,
            "django-cacheops manages the TTLs of its cached queries").require_confirmation(),
    ]),
    define_library("django-constance", "jazzband/django-constance: constance/backends/redisd.py", &[
        define_pattern(&[String], "*constance:*", Keep, "the settings of django-constance"),
    ]),
    define_library("Django", "django/django: contrib/sessions/backends/cache.py, utils/cache.py, core/cache/utils.py", &[
        define_pattern(&[String], "*:django.contrib.sessions.cache* *:views.decorators.cache.* *:template.cache.*",
            Expiring, "Django gives its sessions and cached pages a TTL"),
    ]),
    define_library("limits", "alisaifee/limits: limits/limits.py, limits/storage/redis.py", &[
        define_pattern(&[String, List], "LIMITS:* LIMITER/*", Expiring, "limits gives each counter a TTL"),
    ]),
    define_library("LangChain", "langchain-ai/langchain-community: chat_message_histories/redis.py", &[
        define_pattern(&[List], "*message_store:*", Keep,
            "LangChain's chat histories, which are permanent unless its ttl option is set"),
    ]),
    define_library("LangGraph", "redis-developer/langgraph-redis: langgraph/checkpoint/redis/{base,key_registry}.py", &[
        define_pattern(ANY_TYPE, "checkpoint_write:* checkpoint_latest:* write_keys_zset:*", Keep,
            "LangGraph's checkpoints, which are permanent unless its ttl option is set"),
        define_pattern(&[KeyType::Other], "checkpoint:*", Keep,
            "LangGraph's checkpoints, which are permanent unless its ttl option is set").require_confirmation(),
    ]),
    define_library("scrapy-redis", "rmax/scrapy-redis: src/scrapy_redis/defaults.py", &[
        define_pattern(&[Set], "*:dupefilter", Keep, "the requests that a scrapy-redis spider has seen"),
        define_pattern(&[List, Set, ZSet], "*:requests *:start_urls", Keep,
            "the waiting requests of a scrapy-redis spider").require_confirmation(),
    ]),

    // Ruby
    define_library("Resque", "resque/resque: lib/resque/data_store.rb; resque/resque-scheduler: delaying_extensions.rb", &[
        define_pattern(ANY_TYPE, "resque:* *:resque:*", Keep,
            "Resque's queues, workers, and delayed and failed jobs; clear the failed ones in Resque"),
    ]),
    define_library("Sidekiq", "sidekiq/sidekiq: lib/sidekiq/{api,client,launcher}.rb", &[
        define_pattern(&[String], "*stat:processed *stat:failed", Keep, "Sidekiq's running totals"),
        define_pattern(&[String], "*stat:processed:????-??-?? *stat:failed:????-??-??", Disposable(1_825 * DAY),
            "Sidekiq's daily counters, which its current versions expire after 5 years").require_confirmation(),
        define_pattern(&[List], "queue:* *:queue:*", Keep,
            "a Sidekiq queue, which holds waiting jobs").require_confirmation(),
        define_pattern(&[Set], "queues processes *:queues *:processes", Keep,
            "Sidekiq's lists of its queues and processes").require_confirmation(),
        define_pattern(&[ZSet], "schedule retry dead *:schedule *:retry *:dead", Keep,
            "Sidekiq's scheduled, retrying and dead jobs; dead_max_jobs limits the last").require_confirmation(),
    ]),
    define_library("sidekiq-cron", "sidekiq-cron/sidekiq-cron: lib/sidekiq/cron/job.rb", &[
        define_pattern(&[Hash, ZSet, List, Set], "*cron_job:* *cron_jobs *cron_jobs:*", Keep,
            "sidekiq-cron's periodic jobs"),
    ]),
    define_library("sidekiq-unique-jobs", "mhenrixon/sidekiq-unique-jobs: lib/sidekiq_unique_jobs/{config,key}.rb", &[
        define_pattern(ANY_TYPE, "*uniquejobs:*", Keep,
            "the locks of sidekiq-unique-jobs; its reaper removes the orphaned ones"),
    ]),
    define_library("Flipper", "flippercloud/flipper: lib/flipper/adapters/redis.rb", &[
        define_pattern(&[Set], "*flipper_features", Keep, "Flipper's list of feature flags"),
        define_pattern(&[Hash], "", Keep, "named like a Flipper feature flag")
            .with_related_keys(RelatedKeys::Sibling("flipper_features", Set)),
    ]),
    define_library("Rollout", "fetlife/rollout: its Redis adapter", &[
        define_pattern(&[String], "*feature:__features__", Keep, "Rollout's list of feature flags"),
        define_pattern(&[String, ZSet], "feature:* *:feature:*", Keep,
            "Rollout's feature flags and their history").require_confirmation(),
    ]),
    define_library("Rack::Attack", "rack/rack-attack: lib/rack/attack/cache.rb", &[
        define_pattern(&[String], "*rack::attack:*", Expiring, "Rack::Attack gives each counter a TTL"),
    ]),

    // PHP
    define_library("Laravel Horizon", "laravel/horizon: src/Repositories/Redis{Job,Tag,Metrics}Repository.php", &[
        define_pattern(&[Set, ZSet], "*horizon:monitoring *horizon:monitored_jobs", KeepWithDependents,
            "Horizon keeps the jobs that have a monitored tag"),
        define_pattern(&[String, Set, ZSet, Hash],
            "*horizon:job_id *horizon:*_jobs *horizon:measured_* *horizon:masters *horizon:supervisors", Keep,
            "Horizon's id counter and its lists of jobs and workers"),
        define_pattern(&[Hash], "*horizon:????????-????-????-????-???????????? *horizon:[0-9]*", Disposable(HOUR),
            "Horizon's copies of jobs, which it writes again without a TTL after they have expired")
            .require_confirmation(),
        define_pattern(ANY_TYPE, "*horizon:*", Keep, "Horizon's metrics and tags").require_confirmation(),
    ]),
    define_library("Laravel", "laravel/framework: Queue/RedisQueue.php, Cache/{RedisTaggedCache,RedisTagSet,TagSet}.php", &[
        define_pattern(&[List], "*queues:*", Keep, "named like a Laravel queue, which holds waiting jobs"),
        define_pattern(&[ZSet], "*queues:*:delayed *queues:*:reserved", Keep,
            "Laravel's delayed and running jobs"),
        define_pattern(&[String], "*illuminate:queue:restart", Keep,
            "Laravel's workers restart whenever this key changes"),
        define_pattern(&[String], "*tag:*:key", Keep,
            "the id of a Laravel cache tag; without it, the tag's entries are lost"),
        define_pattern(&[Set], "*:forever_ref", Keep,
            "Laravel lists a tag's permanent entries here; flush the tag to remove both"),
        define_pattern(&[Set], "*:standard_ref", Index { min_ttl: DEFAULT_RENEW_TTL_MS, marker: ":standard_ref" },
            "Laravel's tag sets outlive their entries"),
        define_pattern(&[ZSet], "*tag:*:entries", Keep,
            "Laravel's tag sets may list permanent entries; trim them with cache:prune-stale-tags"),
    ]),
    define_library("Symfony Cache", "symfony/cache: Adapter/RedisTagAwareAdapter.php", &[
        define_pattern(&[Set], r"*\x00tags\x00* *\x01tags\x01*", Keep,
            "Symfony's tag sets must not expire or be evicted before their items; prune their members"),
    ]),
    define_library("Symfony Messenger", "symfony/redis-messenger: Transport/Connection.php", &[
        define_pattern(&[ZSet], "*__queue", Keep, "Symfony Messenger's delayed messages"),
        define_pattern(&[Stream], "messages", Keep,
            "named like Symfony Messenger's stream of waiting messages; set delete_after_ack"),
    ]),
    define_library("TYPO3", "TYPO3/typo3: sysext/core/Classes/Cache/Backend/RedisBackend.php", &[
        define_pattern(&[Set], "*identTags:* *tagIdents:*", Keep,
            "TYPO3's tag sets; schedule its caching framework's garbage collection to prune them"),
        define_pattern(&[String], "*identData:*", Expiring, "TYPO3 gives each cache entry a TTL"),
    ]),
    define_library("Magento", "colinmollenhour/Cm_Cache_Backend_Redis: Cm/Cache/Backend/Redis.php", &[
        define_pattern(&[Hash], "zc:k:*", Disposable(2 * HOUR),
            "Magento's cache entries, which never expire if they are saved without a lifetime"),
        define_pattern(&[Set], "zc:ti:* zc:tags zc:ids", Keep,
            "Magento invalidates its cache by these tag sets; its backend's garbage collection prunes them"),
    ]),
    define_library("phpredis", "phpredis/phpredis: redis_session.c", &[
        define_pattern(&[String], "PHPREDIS_SESSION:* PHPREDIS_CLUSTER_SESSION:*", Expiring,
            "phpredis gives each session a TTL"),
    ]),
    define_library("Prometheus client for PHP", "PromPHP/prometheus_client_php: Storage/AbstractRedis.php", &[
        define_pattern(&[Hash, Set], "*PROMETHEUS_*", Keep, "the metrics of Prometheus's PHP client"),
    ]),

    // Java
    define_library("Spring Session", "spring-projects/spring-session: RedisIndexedSessionRepository.java", &[
        define_pattern(&[Set, ZSet], "*PRINCIPAL_NAME_INDEX_NAME:* *spring:session:*", Keep,
            "Spring Session finds its sessions here; it trims these sets if keyspace events are on"),
        define_pattern(&[String], "*spring:session:sessions:expires:*", KeepWithDependents,
            "Spring Session removes the TTL of a session that has a negative timeout"),
        define_pattern(&[Hash], "*spring:session:sessions:*", Expiring,
            "Spring Session gives each session a TTL"),
    ]),
    define_library("Spring Security OAuth", "spring-attic/spring-security-oauth: RedisTokenStore.java", &[
        define_pattern(&[String, Set, List], "*refresh_auth:* *auth_to_access:* *client_id_to_access:* *uname_to_access:*",
            Keep, "Spring Security OAuth's tokens and their indexes; a token without a TTL is valid"),
        define_pattern(&[String], "*access_to_refresh:* *refresh_to_access:*", Disposable(30 * DAY),
            "Spring Security OAuth leaves these mappings behind when an access token expires"),
        define_pattern(&[String], "access:* *:access:*", KeepWithDependents,
            "Spring Security OAuth has access tokens that never expire").require_confirmation(),
        define_pattern(&[String], "refresh:* auth:* *:refresh:* *:auth:*", Keep,
            "Spring Security OAuth's tokens and their indexes; a token without a TTL is valid").require_confirmation(),
    ]),
    define_library("Spring Data Redis", "spring-projects/spring-data-redis: RedisKeyValueAdapter.java, IndexWriter.java; 1.8: RedisCache.java", &[
        define_pattern(&[ZSet], "*~keys", Keep,
            "Spring's cache lists its keys here in order to clear them; use key prefixes instead"),
        define_pattern(&[Hash, Set], "", Keep,
            "named like a Spring Data repository, whose entities have optional TTLs; prune its index sets")
            .with_related_keys(RelatedKeys::IdSet),
    ]),
    define_library("Redisson", "redisson/redisson: Redisson{MapCache,DelayedQueue,FencedLock}.java", &[
        define_pattern(ANY_TYPE, "*redisson_*", Keep, "the state of Redisson's maps, queues and locks"),
    ]),
    define_library("Sa-Token", "dromara/Sa-Token: StpLogic.java, SaTokenDao.java", &[
        define_pattern(&[String], "satoken:*", Keep,
            "Sa-Token's logins and bans, which are permanent if their timeout is -1"),
    ]),

    // Go
    define_library("asynq", "hibiken/asynq: internal/base/base.go", &[
        define_pattern(&[Hash], "*asynq:{*}:t:*", Keep,
            "asynq's pending and archived tasks have the same shape; upgrade asynq to stop orphaned ones"),
        define_pattern(ANY_TYPE, "*asynq:*", Keep, "asynq's queues and counters"),
    ]),
    define_library("Harbor", "goharbor/harbor: src/controller/blob/controller.go, src/jobservice/common/rds/keys.go", &[
        define_pattern(ANY_TYPE, "{harbor_job_service_namespace}:*", Keep,
            "Harbor's jobs, which get a TTL only when they succeed"),
        define_pattern(&[String], "upload:????????-????-????-????-????????????:size", Disposable(DAY),
            "the sizes of Harbor's finished uploads, which its current versions expire")
            .with_confirmation(ConfirmationScope::AnyDb),
    ]),
    define_library("gocraft/work", "gocraft/work: redis.go", &[
        define_pattern(&[Set], "*:known_jobs *:worker_pools", Keep, "the job types and workers of gocraft/work"),
        define_pattern(ANY_TYPE, "*:jobs:* *:worker_pools:* *:scheduled *:retry *:dead", Keep,
            "the waiting, scheduled and dead jobs of gocraft/work").require_confirmation(),
    ]),
    define_library("rmq", "adjust/rmq: redis_keys.go", &[
        define_pattern(ANY_TYPE, "rmq::*", Keep, "rmq's queues; its cleaner removes those of dead connections"),
    ]),
    define_library("Machinery", "RichardKnop/machinery: v2/brokers/redis/redis.go, v2/config/config.go", &[
        define_pattern(&[List, ZSet], "machinery_tasks delayed_tasks", Keep,
            "Machinery's waiting and delayed tasks"),
    ]),
    define_library("gocache", "eko/gocache: store/redis/redis.go", &[
        define_pattern(&[Set], "gocache_tag_*", Keep, "gocache invalidates its entries by these tag sets"),
    ]),
    define_library("Tyk", "TykTechnologies/tyk: gateway/api_loader.go", &[
        define_pattern(&[String], "apikey-*", Keep,
            "named like Tyk's API keys, which have no TTL if they were issued without an expiry"),
    ]),

    // .NET
    define_library("Hangfire", "marcoCasamento/Hangfire.Redis.StackExchange: RedisConnection.cs, RedisWriteOnlyTransaction.cs", &[
        define_pattern(ANY_TYPE, "*{hangfire}:* hangfire:* *:recurring-jobs *:stats:succeeded", Keep,
            "Hangfire removes the TTL of each job that has not finished"),
        define_pattern(&[Hash, List], "*:job:* *:recurring-job:*", Keep,
            "Hangfire removes the TTL of each job that has not finished").require_confirmation(),
    ]),
    define_library("ASP.NET Core Data Protection", "dotnet/aspnetcore: RedisDataProtectionBuilderExtensions.cs", &[
        define_pattern(&[List], "*DataProtection-Keys*", Keep,
            "ASP.NET Core's key ring, without which no cookie can be decrypted"),
    ]),
    define_library("ASP.NET session state", "Azure/aspnet-redis-providers: KeyGenerator.cs", &[
        define_pattern(&[String, Hash], "{*}_SessionStateItemCollection {*}_SessionTimeout", Expiring,
            "ASP.NET gives each session a TTL"),
    ]),
    define_library("ServiceStack", "ServiceStack/ServiceStack.Redis: RedisClient.cs", &[
        define_pattern(&[Set, String], "ids:[A-Z]* seq:[A-Z]*", Keep,
            "the ids of ServiceStack's stored entities").require_confirmation(),
        define_pattern(&[String], "urn:*:*", Keep, "ServiceStack's stored entities").require_confirmation(),
    ]),

    // Servers in other languages
    define_library("Rspamd", "rspamd/rspamd: src/plugins/lua/bayes_expiry.lua, src/libstat/backends/redis_backend.cxx", &[
        define_pattern(&[Hash], "RS", Keep, "the totals of Rspamd's classifier").require_confirmation(),
        define_pattern(&[Hash], "RS*_[0-9]*", Keep,
            "Rspamd removes the TTL of its classifier's significant tokens").require_confirmation(),
    ]),
];

const fn define_library(
    name: &'static str,
    source: &'static str,
    patterns: &'static [LibraryPattern],
) -> Library {
    Library { name, source, patterns }
}

const fn define_pattern(
    key_types: &'static [KeyType],
    globs: &'static str,
    retention: RetentionPolicy,
    reason: &'static str,
) -> LibraryPattern {
    LibraryPattern { key_types, globs, retention, reason, confirmation: None, related_keys: None }
}

impl LibraryPattern {
    const fn require_confirmation(self) -> Self {
        self.with_confirmation(ConfirmationScope::SameDb)
    }

    const fn with_confirmation(self, scope: ConfirmationScope) -> Self {
        Self { confirmation: Some(scope), ..self }
    }

    const fn with_related_keys(self, related_keys: RelatedKeys) -> Self {
        Self { related_keys: Some(related_keys), ..self }
    }

    pub fn is_kept(&self) -> bool {
        matches!(self.retention, Keep | KeepWithDependents)
    }
}

/// Whether the key has the form of any pattern's `related_keys`.
pub fn is_related_key(name: &[u8], key_type: KeyType) -> bool {
    RELATED_KEYS.iter().any(|related_keys| match *related_keys {
        RelatedKeys::Suffixes(groups) => {
            (groups.iter().copied().flatten()).any(|&(suffix, suffix_type)| {
                suffix_type == key_type && name.ends_with(suffix.as_bytes())
            })
        }
        RelatedKeys::Prefix(prefix, prefix_type) => {
            prefix_type == key_type && name.starts_with(prefix.as_bytes())
        }
        RelatedKeys::Sibling(sibling, sibling_type) => {
            sibling_type == key_type && name.ends_with(sibling.as_bytes())
        }
        RelatedKeys::IdSet => key_type == Set && is_id_set_name(name),
    })
}

pub fn is_id_set_name(name: &[u8]) -> bool {
    name.iter().all(|byte| byte.is_ascii_alphabetic() || b"._-".contains(byte))
}

static RELATED_KEYS: LazyLock<Vec<RelatedKeys>> = LazyLock::new(|| {
    let patterns = LIBRARIES.iter().flat_map(|library| library.patterns);
    patterns.filter_map(|pattern| pattern.related_keys).collect()
});
