import { join } from 'node:path'
import * as fc from 'fast-check'
import { expect, test } from 'vitest'
import { findSafeConfig } from '../../plugin/sandbox/git/quarantine.ts'
import { runProcess } from '../../scripts/harness/cli.ts'
import { writeFiles } from '../../scripts/harness/system.ts'
import { createTestDirectory } from '../support/fixtures.ts'

/** Pieces of git's config syntax, including the forms that git itself never writes. */
const FRAGMENTS = [
  ['[core]', '[user]', '[CORE]', '[user "a"]', '[branch.a]', '[user "\\"]"]'],
  ['\n', '\n', '\n', '\r\n', '\r', '\\\n', '\t', ' ', '#', ';', '"', '\uFEFF'],
  ['pager = run', 'pager=run', 'PAGER = run', 'name = a', 'name = a\\'],
].flat()

test('git finds no command in a config that is considered safe, nor in its replacement', async () => {
  const path = join(createTestDirectory(), 'config')
  const hasPager = async (text) => {
    writeFiles(join(path, '..'), { config: text })
    const args = ['config', '--file', path, '--get', 'core.pager']
    return (await runProcess({ command: 'git', args, cwd: '/', env: process.env })).code === 0
  }
  const texts = fc.array(fc.constantFrom(...FRAGMENTS), { maxLength: 7 }).map((parts) => parts.join(''))
  let unsafeCount = 0
  await fc.assert(
    fc.asyncProperty(texts, texts, async (before, after) => {
      const text = `${before}[core]${after}\npager = run\n`
      if (await hasPager(text)) unsafeCount++
      expect(await hasPager(findSafeConfig(path, '') ?? text)).toBe(false)
    }),
    { seed: 1, numRuns: 200 },
  )
  expect(unsafeCount).toBeGreaterThan(20)
})

test('a config as git writes it is left unchanged, unless it gains a command', () => {
  const trusted = '[alias]\n\tst = status\n'
  const benign = `${trusted}[branch "main"]\n\tremote = origin\n[remote "origin"]\n\turl = /a\n`
  const check = (config) =>
    findSafeConfig(join(writeFiles(createTestDirectory(), { config }), 'config'), trusted)
  expect(check(benign)).toBeUndefined()
  expect(check(`${benign}[core]\n\tfsmonitor = run\n`)).toBe(benign)
})
