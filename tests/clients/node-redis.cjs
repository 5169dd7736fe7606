// node-redis's own methods for the backported commands, against the server at SAFESTR_URL.
const assert = require('node:assert/strict');
const { test } = require('node:test');
const { createClient } = require('redis');

const url = process.env.SAFESTR_URL;
assert.ok(url, 'SAFESTR_URL is not set: run scripts/test-clients.sh');

const HELLO_DIGEST = 'b6acb9d84a38ff74'; // of "Hello world"
const createCondition = (condition, matchValue) => ({ condition, matchValue });
const createExpiration = (value) => ({ type: 'EX', value });

function testBothProtocols(name, runTest) {
  for (const RESP of [2, 3]) {
    test(`${name}, RESP${RESP}`, { timeout: 60_000 }, async (context) => {
      const client = await createClient({ url, RESP, socket: { reconnectStrategy: false } }).connect();
      context.after(() => client.destroy());
      await client.flushAll();
      await runTest(client);
    });
  }
}

async function assertTtl(client, key, expected) {
  const ttl = await client.ttl(key);
  assert.ok(expected - 10 < ttl && ttl <= expected, `${key} has TTL ${ttl}, not ${expected}`);
}

testBothProtocols('SET conditions', async (client) => {
  assert.equal(await client.set('k', 'a', createCondition('IFEQ', 'a')), null);
  assert.equal(await client.set('k', 'a', createCondition('IFNE', 'a')), 'OK');
  assert.equal(await client.set('k', 'b', createCondition('IFNE', 'a')), null);
  assert.equal(await client.set('k', 'Hello world', { ...createCondition('IFEQ', 'a'), expiration: createExpiration(60) }), 'OK');
  assert.equal(await client.set('k', 'c', createCondition('IFDNE', HELLO_DIGEST)), null);
  const swapOptions = { ...createCondition('IFDEQ', HELLO_DIGEST), GET: true, expiration: 'KEEPTTL' };
  assert.equal(await client.set('k', 'd', swapOptions), 'Hello world');
  assert.equal(await client.get('k'), 'd');
  await assertTtl(client, 'k', 60);
});

testBothProtocols('SET NX GET', async (client) => {
  assert.equal(await client.set('k', 'a', { condition: 'NX', GET: true }), null);
  assert.equal(await client.set('k', 'b', { condition: 'NX', GET: true }), 'a');
  assert.equal(await client.get('k'), 'a');
});

testBothProtocols('DELEX', async (client) => {
  for (const [failingCondition, passingCondition] of [
    [createCondition('IFEQ', 'other'), createCondition('IFEQ', 'Hello world')],
    [createCondition('IFNE', 'Hello world'), createCondition('IFNE', 'other')],
    [createCondition('IFDNE', HELLO_DIGEST), createCondition('IFDEQ', HELLO_DIGEST)],
  ]) {
    await client.set('k', 'Hello world');
    assert.equal(await client.delEx('k', failingCondition), 0);
    assert.equal(await client.delEx('k', passingCondition), 1);
    assert.equal(await client.delEx('k'), 0);
  }
});

testBothProtocols('DIGEST', async (client) => {
  assert.equal(await client.digest('k'), null);
  await client.set('k', 'Hello world');
  assert.equal(await client.digest('k'), HELLO_DIGEST);
  await client.lPush('list', 'a');
  await assert.rejects(client.digest('list'), /WRONGTYPE/);
});

testBothProtocols('MSETEX', async (client) => {
  assert.equal(await client.mSetEx({ a: '1', b: '2' }, { expiration: createExpiration(300) }), 1);
  assert.equal(await client.mSetEx({ b: '3', c: '4' }, { mode: 'NX' }), 0);
  assert.equal(await client.mSetEx({ b: '3', c: '4' }, { mode: 'XX' }), 0);
  assert.equal(await client.mSetEx({ b: '5' }, { mode: 'XX', expiration: { type: 'KEEPTTL' } }), 1);
  assert.deepEqual(await client.mGet(['a', 'b', 'c']), ['1', '5', null]);
  await assertTtl(client, 'a', 300);
  await assertTtl(client, 'b', 300);
});

testBothProtocols('INCREX', async (client) => {
  const increment = (ttl) => client.increx('k', { by: 2, upperBound: 5, expiration: { ...createExpiration(ttl), ENX: true } });
  assert.deepEqual([await increment(900), await increment(60), await increment(60)], [[2, 2], [4, 2], [4, 0]]);
  assert.deepEqual(await client.increx('k', { by: 2, upperBound: 5, saturate: true }), [5, 1]);
  await assertTtl(client, 'k', 900);
  // RESP2 has no doubles.
  const expectedFloats = client.options.RESP === 3 ? [5.5, 0.5] : ['5.5', '0.5'];
  assert.deepEqual(await client.incrExByFloat('k', 0.5), expectedFloats);
});

testBothProtocols('in MULTI', async (client) => {
  const replies = await client
    .multi()
    .mSetEx({ k: '1' }, { expiration: createExpiration(60) })
    .set('k', '2', createCondition('IFEQ', '1'))
    .increx('k')
    .delEx('k', createCondition('IFEQ', '3'))
    .digest('k')
    .exec();
  assert.deepEqual(replies, [1, 'OK', [3, 1], 1, null]);
});
