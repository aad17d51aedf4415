import { execFileSync } from 'node:child_process'
import { chromium, type Browser } from 'playwright-core'
import type { Stack } from './stack.ts'

export function launchChromium(...extraArgs: string[]): Promise<Browser> {
  const executablePath = execFileSync('which', ['chromium'], { encoding: 'utf8' }).trim()
  return chromium.launch({ executablePath, args: ['--disable-gpu', '--disable-quic', ...extraArgs] })
}

/** Returns the link that `dsh-sidecar ui` prints. */
export async function createLoginLink(stack: Stack, ...args: string[]): Promise<string> {
  const { code, stdout, stderr } = await stack.cli('ui', '--no-open', ...args)
  if (code !== 0) throw new Error(`dsh-sidecar ui exited with ${code}: ${stderr}`)
  return stdout.trim()
}
