import { execFile } from 'node:child_process'
import type { Launch } from '../../daemon/runtime/launch.ts'
import { EXIT_WITH_PARENT_FLAGS, getPackagePath } from '../../daemon/utils/package.ts'
import { getCleanEnv } from './system.ts'

export function buildCliLaunch(home: string, args: string[], env: NodeJS.ProcessEnv = {}): Launch {
  return {
    command: process.execPath,
    args: [...EXIT_WITH_PARENT_FLAGS, getPackagePath('bin/dsh-sidecar.js'), ...args],
    cwd: '/',
    env: { ...getCleanEnv(), DSH_SIDECAR_HOME: home, ...env },
  }
}

export interface ProcessOutcome {
  code: number | null
  stdout: string
  stderr: string
}

/** Resolves when the process exits, also with a non-zero exit code. */
export function runProcess({ command, args, cwd, env }: Launch): Promise<ProcessOutcome> {
  return new Promise((resolve) => {
    const child = execFile(command, args, { cwd, env, maxBuffer: 1 << 26 }, (_, stdout, stderr) =>
      resolve({ code: child.exitCode, stdout, stderr }),
    )
    child.stdin?.end()
  })
}

export const runCli = (home: string, args: string[], env?: NodeJS.ProcessEnv) =>
  runProcess(buildCliLaunch(home, args, env))

/** `flags` are passed to `token create`. */
export async function createToken(home: string, name: string, flags: string[] = [], env?: NodeJS.ProcessEnv) {
  const { code, stdout, stderr } = await runCli(home, ['token', 'create', name, ...flags], env)
  if (code !== 0) throw new Error(`token create failed: ${stderr}`)
  return stdout.trim()
}
