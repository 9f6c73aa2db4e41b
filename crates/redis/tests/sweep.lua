-- Evaluates ARGV[1] for each pair `a`, `b` of awkward numbers. Returns a digest of every bit of
-- every result and error.

local numbers = {
    0, 1, 2, 3, 0.1, 0.5, 0.7, 1.5, 10, 65, 255.9, 710, 12345.678, 999999.25, 1e22, 1e300, 1e-300,
    2 ^ 31 - 1, 2 ^ 31, 2 ^ 32 + 2, 2 ^ 53, 2 ^ 63, 1.5 * 2 ^ 63, 2 ^ 64, 5e-324, math.pi, math.huge,
    -- A plain NaN, one with a payload, and a signalling one.
    (struct.unpack('>d', '\127\248\0\0\0\0\0\0')),
    (struct.unpack('>d', '\127\252\0\0\0\0\0\5')),
    (struct.unpack('>d', '\127\244\0\0\0\0\0\9')),
}
for at = 1, #numbers do
    numbers[#numbers + 1] = -numbers[at]
end

local evaluate = assert(loadstring('local a, b = ... return ' .. ARGV[1]))
local results = {}
for _, a in ipairs(numbers) do
    for _, b in ipairs(numbers) do
        for _, it in ipairs({pcall(evaluate, a, b)}) do
            results[#results + 1] = type(it) == 'number' and struct.pack('>d', it) or tostring(it)
        end
    end
end
return redis.sha1hex(table.concat(results, ' ')):sub(1, 12)
