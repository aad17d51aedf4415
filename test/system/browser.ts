import { execFileSync } from 'node:child_process'
import { join } from 'node:path'
import type { Browser, BrowserContextOptions, Page } from 'playwright-core'
import { installDsh } from '../../daemon/runtime/install.ts'
import { EXIT_WITH_PARENT_FLAGS, getPackagePath } from '../../daemon/utils/package.ts'
import { runProcess } from '../../scripts/harness/cli.ts'
import type { Stack } from '../../scripts/harness/stack.ts'
import { getCleanEnv, findFreePort, writeFiles } from '../../scripts/harness/system.ts'

/** Packs the bundle, adds it to a stock `dsh web`, and runs that as the stack's dsh. Resolves to its URL. */
export async function startPackedDsh(stack: Stack): Promise<string> {
  const packArgs = ['pack', '--silent', '--ignore-scripts', '--pack-destination', stack.base]
  const tarball = join(
    stack.base,
    execFileSync('npm', packArgs, { cwd: getPackagePath(), encoding: 'utf8' }).trim(),
  )
  const [bin, home, baseEnv] = [await installDsh(), writeFiles(join(stack.base, 'dsh'), {}), getCleanEnv()]
  const PATH = `${baseEnv.PATH}:${getPackagePath('node_modules/.bin')}`
  const env = { ...baseEnv, ...stack.model.env, PATH, DSH_HOME: home, DSH_SIDECAR_HOME: stack.home }
  const buildDshLaunch = (...args: string[]) => ({
    command: process.execPath,
    args: [...EXIT_WITH_PARENT_FLAGS, bin, ...args],
    cwd: home,
    env,
  })

  const addResult = await runProcess(buildDshLaunch('plugin', '--profile', 'web', 'add', tarball))
  if (addResult.code !== 0) throw new Error(`dsh plugin add failed: ${addResult.stdout}${addResult.stderr}`)
  const port = await findFreePort()
  stack.dsh.spawn(buildDshLaunch('web', '--port', String(port), '--no-open'))
  await stack.waitUntilReady()
  return `http://127.0.0.1:${port}`
}

/** Opens dsh's web UI in a new browser context. */
export async function openDsh(
  browser: Browser,
  url: string,
  options: BrowserContextOptions = {},
): Promise<Page> {
  const page = await browser.newPage({
    locale: 'en-US',
    viewport: { width: 1200, height: 860 },
    permissions: ['clipboard-read', 'clipboard-write'],
    ...options,
  })
  // A new dsh home shows a welcome dialog on the first page load.
  await page.addLocatorHandler(page.getByRole('button', { name: /^(Continue|继续)$/ }), (button) =>
    button.click(),
  )
  await page.goto(url)
  return page
}

/** Opens Settings → dsh-sidecar, and unlocks the panel if `token` is set. */
export async function openPanel(page: Page, token?: string) {
  await page.getByRole('button', { name: /^(Settings|设置)$/ }).click()
  await page.getByRole('button', { name: 'dsh-sidecar' }).click()
  const panel = page.getByRole('region', { name: 'dsh-sidecar' })
  if (token !== undefined) {
    const input = panel.getByLabel(/Admin token|管理员令牌/)
    await input.fill(token)
    await input.press('Enter')
    await panel.getByRole('navigation').waitFor()
  }
  return panel
}
