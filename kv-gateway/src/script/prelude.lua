-- Makes the globals those of a Redis script. It runs once in each sandbox, before they become read-only.
local command, sha1hex, encode, decode, null = ...

local function keep_only(library, names)
    for name in pairs(library) do
        if not string.find(names, " " .. name .. " ", 1, true) then
            library[name] = nil
        end
    end
end

-- A search is not interrupted while it tries one place, so its time is bounded by its arguments' lengths.
for _, name in ipairs({ "find", "match", "gmatch", "gsub" }) do
    local search = string[name]
    string[name] = function(text, pattern, ...)
        if #tostring(text) * #tostring(pattern) > 2 ^ 30 then
            error("the string and the pattern are too long to be searched", 2)
        end
        return search(text, pattern, ...)
    end
end

-- A sort is interrupted only in a comparison that is written in Lua.
local sort = table.sort
function table.sort(list, is_less)
    sort(list, is_less or function(a, b)
        return a < b
    end)
end

local function signed(operation)
    return function(...)
        return (operation(...) + 2 ^ 31) % 2 ^ 32 - 2 ^ 31
    end
end

bit = { tobit = signed(bit32.bor), rol = signed(bit32.lrotate), ror = signed(bit32.rrotate) }
for _, name in ipairs({ "band", "bor", "bxor", "bnot", "lshift", "rshift", "arshift" }) do
    bit[name] = signed(bit32[name])
end

cjson = { encode = encode, decode = decode, null = null }

redis = { pcall = command, sha1hex = sha1hex, LOG_DEBUG = 0, LOG_VERBOSE = 1, LOG_NOTICE = 2, LOG_WARNING = 3 }
server = redis

function redis.call(...)
    local reply = command(...)
    if type(reply) == "table" and reply.err then
        error(reply.err, 0)
    end
    return reply
end

function redis.error_reply(text)
    text = string.gsub(text, "^%-", "")
    return { err = string.find(text, " ", 1, true) and text or "ERR " .. text }
end

function redis.status_reply(text)
    return { ok = text }
end

function redis.log() end

function redis.replicate_commands()
    return true
end

keep_only(string, " byte char find format gmatch gsub len lower match rep reverse sub upper ")
keep_only(table, " concat foreach foreachi getn insert maxn remove sort ")
setmetatable(_G, {
    __metatable = false,
    __index = function(_, name)
        error("Script attempted to access nonexistent global variable '" .. tostring(name) .. "'", 2)
    end,
})
keep_only(
    _G,
    " _G _VERSION assert bit cjson error getmetatable ipairs math next pairs pcall rawequal rawget rawset"
        .. " redis select server setmetatable string table tonumber tostring type unpack xpcall "
)
