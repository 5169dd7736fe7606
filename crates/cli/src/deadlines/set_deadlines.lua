-- Sets the deadline of each key that still has the expected type and deadline, and returns how many
-- it set. ARGV is the type, or '' for any; then each key's expected and new deadline, or '' for none.
local call, expected_type, changed_count = redis.call, ARGV[1], 0

local function get_time()
  local time = call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

local now
local function has_deadline(key, deadline)
  if deadline == '' then return call('PTTL', key) == -1 end
  if has_expire_time then return call('PEXPIRETIME', key) == tonumber(deadline) end
  -- PTTL counts from a time between two readings of the clock.
  local earliest = now or get_time()
  local ttl = call('PTTL', key)
  now = deadline - ttl == earliest and earliest or get_time()
  return ttl >= 0 and earliest + ttl <= deadline + 0 and deadline + 0 <= now + ttl
end

for index = 1, #KEYS do
  local key, expected, new = KEYS[index], ARGV[2 * index], ARGV[2 * index + 1]
  if expected_type == '' or call('TYPE', key).ok == expected_type then
    if expected == '' and has_expire_nx then
      changed_count = changed_count + call('PEXPIREAT', key, new, 'NX')
    elseif has_deadline(key, expected) then
      changed_count = changed_count + (new == '' and call('PERSIST', key) or call('PEXPIREAT', key, new))
    end
  end
end
return changed_count
