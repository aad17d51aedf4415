import * as fc from 'fast-check'
import { expect, test } from 'vitest'
import { isInside } from '../../shared/paths.ts'
import { truncateEnd, getTextPage, truncateStart } from '../../daemon/utils/text.ts'

const texts = fc.string({ unit: 'grapheme', maxLength: 40 })

test('truncation respects the maximum length and splits no surrogate pair', async () => {
  await fc.assert(
    fc.property(texts, fc.integer({ min: 2, max: 30 }), (text, maxLength) =>
      [truncateEnd(text, maxLength), truncateStart(text, maxLength)].every(
        (truncated) => truncated.length <= maxLength && truncated.isWellFormed(),
      ),
    ),
    { seed: 1 },
  )
})

test('paging yields every character once', async () => {
  await fc.assert(
    fc.property(texts, fc.integer({ min: 1, max: 9 }), (text, pageSize) => {
      const pages = []
      for (let offset = 0; offset !== undefined; offset = pages.at(-1).nextOffset)
        pages.push(getTextPage(text, offset, pageSize))
      return (
        pages.every((page) => page.text.isWellFormed()) && pages.map((page) => page.text).join('') === text
      )
    }),
    { seed: 1 },
  )
})

test.each([
  ['/a/b', '/a/b', true],
  ['/a/b/c', '/a/b', true],
  ['/a/bc', '/a/b', false],
  ['/a', '/a/b', false],
  ['/a', '/', true],
])('%s inside %s: %s', (path, directory, expected) => {
  expect(isInside(path, directory)).toBe(expected)
})
