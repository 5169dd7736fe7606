-- safestr's counters for Prometheus: redis_exporter --script=redis_exporter.lua
--
-- The exporter turns each pair that this returns into redis_script_values{key="<name>"}.
-- If the script fails, the exporter reports the whole node as down. So a missing module or grant is
-- a value here, never an error, and no field is assumed that an older module might lack.
local values = {}

local function add_value(name, number)
  values[#values + 1] = name
  values[#values + 1] = string.format('%.0f', number)
end

local function add_flag(name, is_set)
  add_value(name, is_set and 1 or 0)
end

local function add_totals(info)
  for name, value in string.gmatch(info, '(safestr_[%w_]+):([^\r\n]*)') do
    if name == 'safestr_policy_digest' then
      -- Prometheus has only floats, which hold 48 of the digest's 64 bits exactly.
      add_value(name, tonumber(string.sub(value, 2, 7), 16) * 2 ^ 24 + tonumber(string.sub(value, 8, 13), 16))
    elseif name == 'safestr_policy_from' then
      add_flag('safestr_policy_from_primary', value == 'primary')
    elseif tonumber(value) then
      add_value(name, tonumber(value))
    end
  end
end

local function add_rule(reply)
  local rule = {}
  for index = 1, #reply, 2 do
    rule[reply[index]] = reply[index + 1]
  end
  -- A label must be UTF-8, and a pattern need not be.
  local name = string.gsub(rule.pattern, '[^ -~]', function(byte)
    return string.format('\\x%02x', string.byte(byte))
  end)
  -- Rules for different databases can share a pattern. A space in a pattern is listed as \x20, so
  -- this name is unique.
  if rule.db then
    name = name .. ' db ' .. rule.db
  end
  for _, counter in ipairs({ 'flagged', 'refused', 'repaired', 'swept', 'leaked', 'renewed' }) do
    if rule[counter] then
      add_value('safestr_rule_' .. counter .. ':' .. name, rule[counter])
    end
  end
end

-- Without the module, this section is empty. An error comes back as a table.
local info = redis.pcall('INFO', 'safestr')
if type(info) ~= 'string' then
  return values
end

local is_loaded = string.find(info, 'safestr_rules:', 1, true)
add_flag('safestr_loaded', is_loaded)
if is_loaded then
  add_totals(info)
  local rules = redis.pcall('SAFE.POLICY', 'LIST')
  add_flag('safestr_rules_readable', not rules.err)
  for _, rule in ipairs(rules) do
    add_rule(rule)
  end
end

return values
