import { execFileSync } from 'node:child_process'
import { existsSync, mkdirSync, readdirSync, readFileSync, symlinkSync } from 'node:fs'
import { basename, dirname, join } from 'node:path'
import { expect, test } from 'vitest'
import { getInstallDirectory, installDsh } from '../../daemon/runtime/install.ts'
import { getPackagePath } from '../../daemon/utils/package.ts'
import { createTestDirectory } from '../support/fixtures.ts'
import { writeFiles } from '../../scripts/harness/system.ts'

test('two concurrent installations, after a killed one and a corrupt one, produce one complete dsh', async () => {
  const env = { ...process.env, XDG_CACHE_HOME: createTestDirectory() }
  const cache = dirname(getInstallDirectory(env))
  const deadPid = execFileSync('sh', ['-c', 'echo $$'], { encoding: 'utf8' }).trim()
  writeFiles(join(cache, `staging-${deadPid}-abcdef`), { 'dsh/package.json': '{' })
  writeFiles(getInstallDirectory(env), { 'package.json': '{}' })
  // Reuse the pnpm store of the test run's installation to avoid network access.
  const store = join(dirname(getInstallDirectory()), 'pnpm-store')
  mkdirSync(store, { recursive: true })
  symlinkSync(store, join(cache, 'pnpm-store'))

  const [bin, secondBin] = await Promise.all([installDsh({ env }), installDsh({ env })])

  expect(secondBin).toBe(bin)
  expect(readdirSync(cache).sort()).toEqual([basename(getInstallDirectory(env)), 'pnpm-store'])
  expect(execFileSync(process.execPath, [bin, '--version'], { encoding: 'utf8' })).toBe('0.1.0-rc.8\n')
})

test('an aborted installation leaves no install or staging directory', async () => {
  const env = { ...process.env, XDG_CACHE_HOME: createTestDirectory() }
  await expect(installDsh({ env, signal: AbortSignal.abort() })).rejects.toThrow(/abort/)
  expect(existsSync(getInstallDirectory(env))).toBe(false)
  expect(readdirSync(dirname(getInstallDirectory(env))).filter((name) => name.startsWith('staging'))).toEqual(
    [],
  )
})

test.each(['package-lock.json', 'daemon/runtime/assets/pnpm-lock.yaml'])(
  '%s contains no registry URL',
  (file) => {
    expect(readFileSync(getPackagePath(file), 'utf8')).not.toMatch(/"resolved":|tarball:/)
  },
)
