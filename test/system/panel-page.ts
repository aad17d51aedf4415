import type { Browser, BrowserContext, BrowserContextOptions, Locator, Page } from 'playwright-core'
import { afterAll, afterEach, beforeAll, beforeEach, expect } from 'vitest'
import { createLoginLink, launchChromium } from '../../scripts/harness/browser.ts'
import type { Stack } from '../../scripts/harness/stack.ts'
import { getPanelUrl } from '../../shared/panel.ts'
import { PUBLIC_HOSTNAME } from './tls.ts'

const MAX_TAB_PRESSES = 100

/** Gives each test a logged-in page for /ui. A script error, a dialog or a CSP violation fails the test. */
export function usePanelPage(stack: Stack) {
  let browser: Browser
  let storageState: Awaited<ReturnType<BrowserContext['storageState']>>
  const errors: string[] = []

  const ui = {
    page: undefined as unknown as Page,
    async createContext(options: BrowserContextOptions = {}) {
      const context = await browser.newContext({
        locale: 'en-US',
        viewport: { width: 1280, height: 900 },
        ...options,
      })
      context.setDefaultTimeout(20_000)
      context.on('weberror', (error) => errors.push(String(error.error())))
      context.on('dialog', (dialog) => errors.push(`dialog: ${dialog.message()}`))
      context.on(
        'console',
        (message) => message.text().includes('Content Security Policy') && errors.push(message.text()),
      )
      return context
    },
    openLoggedInPage: async (options: BrowserContextOptions = {}) =>
      (await ui.createContext({ storageState, ...options })).newPage(),
    openRoute: (route: string, page = ui.page) => page.goto(`${getPanelUrl(stack.endpoint)}#${route}`),
    getButton: (name: string | RegExp, container: Locator | Page = ui.page) =>
      container.getByRole('button', { name, exact: true }),
    waitForText: (text: string | RegExp, container: Locator | Page = ui.page) =>
      ('filter' in container ? container.filter({ hasText: text }) : container.getByText(text))
        .filter({ visible: true })
        .first()
        .waitFor(),
    async confirmAction(name: string) {
      await ui.getButton(name).click()
      await ui.getButton(name, ui.page.getByRole('dialog')).click()
    },
    /** Presses Tab until `target` has the focus, then Enter. */
    async activateByKeyboard(target: Locator) {
      const hasFocus = () => target.evaluate((element) => element.matches(':focus'))
      for (let count = 0; count < MAX_TAB_PRESSES && !(await hasFocus()); count++)
        await ui.page.keyboard.press('Tab')
      expect(await hasFocus()).toBe(true)
      await ui.page.keyboard.press('Enter')
    },
  }

  beforeAll(async () => {
    browser = await launchChromium(
      `--host-resolver-rules=MAP ${PUBLIC_HOSTNAME} 127.0.0.1`,
      '--no-proxy-server',
    )
    const page = await (await ui.createContext()).newPage()
    await page.goto(await createLoginLink(stack))
    await ui.getButton('Lock', page).waitFor()
    storageState = await page.context().storageState()
  })
  beforeEach(async () => void (ui.page = await ui.openLoggedInPage()))
  afterEach(async () => {
    await Promise.all(browser.contexts().map((context) => context.close()))
    expect(errors.splice(0)).toEqual([])
  })
  afterAll(() => browser.close())
  return ui
}
