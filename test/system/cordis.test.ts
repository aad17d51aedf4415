// Loads the built plugin into real Cordis releases. The stand-in host provides dsh's services.
import { createRequire } from 'node:module'
import { expect, onTestFinished, test } from 'vitest'
import { getPackagePath } from '../../daemon/utils/package.ts'
import { installNpmPackages } from '../../scripts/harness/install-once.ts'
import { isSocketListening, waitUntil } from '../../scripts/harness/system.ts'
import { getBridgeSocketPath } from '../../shared/home.ts'
import { PANEL_CHANNEL } from '../../shared/panel.ts'
import { BridgeClient } from '../plugin/bridge.ts'
import { MockDsh } from '../plugin/mock-dsh.ts'
import { createTestDirectory } from '../support/fixtures.ts'

/** The release of dsh 0.2.0, and the newest one on npm, which has no `ctx.root`. */
const CORDIS_VERSIONS = ['4.0.4', '4.2.1']

/** Like dsh 0.1.5 to 0.2.2, `handle` reads `webServer`, which this service does not inject. */
const defineConnectionService = (Service) =>
  class extends Service {
    constructor(ctx) {
      super(ctx, 'connection')
    }

    get rpc() {
      const owner = this.ctx
      return { handle: (path) => owner.effect(() => owner.webServer.register(path)) }
    }
  }

test.each(CORDIS_VERSIONS)('on Cordis %s, a turn survives a reload of the plugin', async (version) => {
  const require = createRequire(installNpmPackages('cordis', [`@deepseek-ai/cordis@${version}`]))
  const { Context, Service } = require('@deepseek-ai/cordis')
  const root = new Context()
  const host = new MockDsh()
  host.emit = (...args) => root.emit(...args)
  const routes = new Set<string>()
  const webServer = { register: (path: string) => (routes.add(path), () => routes.delete(path)) }
  await root.plugin((ctx) => {
    for (const [name, service] of Object.entries({ ...host.services, webServer })) ctx.provide(name, service)
  })
  await root.plugin(defineConnectionService(Service))

  const bridge = new BridgeClient(createTestDirectory())
  const loadPlugin = async () => {
    const fiber = root.plugin(require(getPackagePath('dist/plugin.js')), { home: bridge.home })
    onTestFinished(() => fiber.dispose())
    await waitUntil(() => isSocketListening(getBridgeSocketPath(bridge.home)), 'the bridge socket')
    await bridge.connect()
    return { unload: () => fiber.dispose() }
  }
  const { unload } = await loadPlugin()
  expect(bridge.host.missing.filter(({ required }) => required)).toEqual([])
  expect([...routes]).toEqual([PANEL_CHANNEL])
  const create = { cwd: '/work', preset: 'ptc', sandbox: 'read-only', approval: 'ask' } as const
  await bridge.call('session.open', { sessionId: 'a', create })
  const turn = await bridge.sendMessage('a', 'Work.')

  await unload()
  expect([...routes]).toEqual([])
  await loadPlugin()
  expect([...routes]).toEqual([PANEL_CHANNEL])
  host.liveAgents.get('a')?.endTurn()
  expect((await bridge.finishTurn(turn)).ending).toMatchObject({ kind: 'completed' })
})
