// The entry point of the page that the daemon serves at /ui.
import { useEffect, useState, useSyncExternalStore } from 'react'
import { createRoot } from 'react-dom/client'
import type { PanelReply, Problem } from '../../shared/panel.ts'
import { toDetachedReply, type SendRequest } from './daemon-client.ts'
import { parseRoute } from './environment.tsx'
import { selectMessages } from './i18n/index.ts'
import { Panel } from './panel.tsx'
import { installStyles } from './styles/index.ts'
import { createTokenStore } from './token-store.ts'

const basePath = location.pathname.replace(/\/+$/, '')
/** Several sidecars can share an origin, under different path prefixes. */
const tokenStore = createTokenStore(`dsh-sidecar.token:${basePath}`)

async function postJson<Value>(path: string, body: object, token?: string, signal?: AbortSignal) {
  const response = await fetch(`${basePath}/${path}`, {
    method: 'POST',
    headers: { 'content-type': 'application/json', ...(token && { authorization: `Bearer ${token}` }) },
    body: JSON.stringify(body),
    signal,
  })
  if (response.ok) return (await response.json()) as PanelReply<Value>
  // A proxy responds with one of these while the daemon is down.
  if (response.status >= 502) throw new Error(`HTTP ${response.status}`)
  const { error } = (await response.json()) as { error: { message: string } }
  const problem: Problem = { code: response.status === 401 ? 'token' : 'rejected', message: error.message }
  return { problem }
}

const send: SendRequest = ({ token, ...call }, signal) => postJson('api', call, token, signal)
const logOut = (token: string) => void postJson('logout', {}, token).catch(toDetachedReply)

const readRoute = () => location.hash.slice(1)

function subscribeToRoute(listener: () => void): () => void {
  addEventListener('hashchange', listener)
  return () => removeEventListener('hashchange', listener)
}

function navigate(route: string, { replace = false } = {}): void {
  history[replace ? 'replaceState' : 'pushState'](null, '', `#${route}`)
  if (!replace) scrollTo(0, 0)
  dispatchEvent(new HashChangeEvent('hashchange'))
}

function Page() {
  const route = useSyncExternalStore(subscribeToRoute, readRoute)
  const [loginProblem, setLoginProblem] = useState<Problem>()
  const { path, query } = parseRoute(route)
  const code = query.get('login')
  useEffect(() => {
    if (code === null) return
    void postJson<{ token: string }>('login', { code })
      .catch(toDetachedReply)
      .then((reply) => {
        const previousToken = tokenStore.readToken()
        if ('value' in reply && previousToken) logOut(previousToken)
        if ('value' in reply) tokenStore.writeToken(reply.value.token)
        setLoginProblem('problem' in reply ? { ...reply.problem, code: 'rejected' } : undefined)
        navigate(path, { replace: true })
      })
  }, [code, path])
  if (code !== null) return null
  return (
    <Panel
      environment={{ isEmbedded: false, send, tokenStore, onLock: logOut, route, navigate }}
      language={navigator.language}
      loginProblem={loginProblem}
    />
  )
}

installStyles()
document.documentElement.lang = selectMessages(navigator.language).locale
const container = document.body.appendChild(document.createElement('main'))
container.className = 'sidecar sc-page'
createRoot(container).render(<Page />)
