import {
  createContext,
  useContext,
  useEffect,
  useRef,
  type AnchorHTMLAttributes,
  type MouseEvent,
} from 'react'
import type { SendRequest } from './daemon-client.ts'
import type { TokenStore } from './token-store.ts'

/** What differs between the daemon's own page and the section in dsh's web UI. */
export interface Environment {
  /** True in dsh's web UI. */
  isEmbedded: boolean
  send: SendRequest
  tokenStore: TokenStore
  /** Called with the token that Lock has removed. */
  onLock?: (token: string) => void
  /** The path and query of the current view, such as `/tasks?status=done`. */
  route: string
  navigate: (route: string, options?: { replace?: boolean }) => void
}

export const EnvironmentContext = createContext<Environment | undefined>(undefined)
/** The URL to which a link appends its route. Empty on the daemon's own page. */
export const LinkBaseContext = createContext('')

export function useEnvironment(): Environment {
  const environment = useContext(EnvironmentContext)
  if (!environment) throw new Error('useEnvironment requires an EnvironmentContext provider.')
  return environment
}

export function parseRoute(route: string) {
  const [path = '', search] = route.split(/\?(.*)/s)
  const [section = '', id] = path.split('/').filter(Boolean)
  return { section, id, path, query: new URLSearchParams(search) }
}

export const getTaskRoute = (taskId: string) => `/tasks/${taskId}`

/** Returns a function that opens a task's page, unless the user has left the calling component meanwhile. */
export function useTaskNavigation(): (taskId: string) => void {
  const { navigate } = useEnvironment()
  const isMounted = useRef(true)
  useEffect(() => () => void (isMounted.current = false), [])
  return (taskId) => {
    if (isMounted.current) navigate(getTaskRoute(taskId))
  }
}

/** Omits the empty values of `query`. */
export function buildRoute(path: string, query: Record<string, string | undefined>): string {
  const entries = Object.entries(query).flatMap(([name, value]) => (value ? [[name, value]] : []))
  return entries.length > 0 ? `${path}?${new URLSearchParams(entries).toString()}` : path
}

export function Link({ to, children, ...props }: { to: string } & AnchorHTMLAttributes<HTMLAnchorElement>) {
  const { navigate } = useEnvironment()
  const onClick = (event: MouseEvent) => {
    if (event.metaKey || event.ctrlKey || event.shiftKey) return
    event.preventDefault()
    navigate(to)
  }
  return (
    <a {...props} href={`${useContext(LinkBaseContext)}#${to}`} onClick={onClick}>
      {children}
    </a>
  )
}
