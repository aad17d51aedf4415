// Preloaded into the private dsh, whose `fetch` ignores proxy variables. `NODE_USE_ENV_PROXY` is not used: it
// proxies loopback addresses, reads `NO_PROXY` differently in each Node release, and reaches agents' commands.
import { Agent, EnvHttpProxyAgent, setGlobalDispatcher } from 'undici'
import { createAddressMatcher, readProxySettings } from './proxy-settings.ts'

const settings = readProxySettings(process.env)
if (settings) {
  const isDirectAddress = createAddressMatcher(settings.noProxy)
  const directAgent = new Agent()
  setGlobalDispatcher(
    new EnvHttpProxyAgent(settings).compose(
      (dispatch) => (options, handler) =>
        isDirectAddress(new URL(options.origin ?? '').hostname)
          ? directAgent.dispatch(options, handler)
          : dispatch(options, handler),
    ),
  )
}
