// BullMQ's queues, through an audit, its proposals and a sweep, against the server at SAFESTR_URL.
const assert = require('node:assert/strict');
const { test } = require('node:test');
const { setTimeout: sleep } = require('node:timers/promises');
const { Queue, Worker } = require('bullmq');
const Redis = require('ioredis');

const url = process.env.SAFESTR_URL;
assert.ok(url, 'SAFESTR_URL is not set: run scripts/test-clients.sh');

// RESP2 sends a map as a flat list.
const parseFields = (list) =>
  Object.fromEntries(list.flatMap((name, index) => (index % 2 ? [] : [[name, list[index + 1]]])));
const createRange = (start, end) => Array.from({ length: end - start }, (_, index) => start + index);

async function waitUntil(isDone) {
  while (!(await isDone())) await sleep(50);
}

for (const prefix of ['bull', '{shop}']) {
  test(`the proposed rules expire no job, with the prefix ${prefix}`, { timeout: 60_000 }, async (context) => {
    const connection = new Redis(url, { maxRetriesPerRequest: null, protocol: 2 });
    const queue = new Queue('mail', { connection, prefix });
    context.after(async () => {
      await queue.close();
      await connection.call('SAFE.POLICY', 'LOAD', '');
      connection.disconnect();
    });
    await connection.flushall();

    const completedNumbers = [];
    async function runWorkerUntil(count) {
      const processJob = async (job) => void completedNumbers.push(job.data.number);
      const worker = new Worker('mail', processJob, { connection, prefix });
      await waitUntil(async () => (await queue.getCompletedCount()) >= count);
      await worker.close();
    }
    const addJobs = (numbers, options) =>
      queue.addBulk(numbers.map((number) => ({ name: 'send', data: { number }, opts: options })));

    const delayedJobs = await addJobs(createRange(0, 5), { delay: 3_600_000 });
    await addJobs(createRange(5, 200));
    await runWorkerUntil(195);
    await addJobs(createRange(200, 230));
    for (const number of createRange(0, 100)) {
      await connection.set(`sess:${number}`, 'x', ...(number % 2 ? ['EX', 1800] : []));
    }

    const shapes = parseFields(await connection.call('SAFE.AUDIT')).unruled.map(parseFields);
    const jobShape = shapes.find((shape) => shape.pattern === `${prefix}:mail:[0-9]*`);
    assert.equal(jobShape.advice, 'keep');
    assert.match(jobShape.why, /removeOnComplete/);
    const rules = shapes.map((shape) => shape.rule).filter(Boolean);
    assert.deepEqual(rules, ['sess:* audit ttl 30m']);

    // The ttl is so short that a wrongly covered key would expire at once.
    await connection.call('SAFE.POLICY', 'LOAD', rules[0].replace('audit ttl 30m', 'repair ttl 200ms sweep'));
    await waitUntil(async () => (await connection.keys('sess:*')).length === 50);

    const [nextJob] = await addJobs([230]);
    assert.equal(nextJob.id, '231', 'the id counter was reset');
    await Promise.all(delayedJobs.map((job) => job.promote()));
    await runWorkerUntil(231);
    assert.deepEqual(completedNumbers.sort((left, right) => left - right), createRange(0, 231));
  });
}
